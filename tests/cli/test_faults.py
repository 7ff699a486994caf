"""One run with many planted backends. Each fault must cost only its own row."""

import json

import pytest

from bench_backends.core.results.store import load_run
from support import COMMAND, bench

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("faults")]

FAULTS = {
    "wrong": ("inaccurate", "model has error 0.05, above the limit of 0.0001, in call 1 of 3"),
    "wronglater": ("inaccurate", "after timing"),
    "memorises": ("inaccurate", "above the limit"),
    "notfinite": ("inaccurate", "NaN"),
    "notfiniteonce": ("inaccurate", "model returned NaN or infinity, in call 3 of 3"),
    "breakstheencoder": ("inaccurate", "what runs before model is wrong"),
    "meddles": ("inaccurate", "above the limit"),
    "raises": ("failed", "RuntimeError: [red]planted[/red]"),
    "exits": ("failed", "exited with status 0 during compile"),
    "crashes": ("failed", "killed by SIGSEGV during compile"),
    "outofmemory": ("failed", "allocate"),
    "killed": ("failed", "out of memory"),
    "recompiles": ("failed", "compiled again while model was being timed"),
    "changesprecision": ("failed", "run.matmul_precision"),
    "refuses": ("unavailable", "this model is not on my list"),
    "unimportable": ("unavailable", "planted_bench.absent"),
    "needy": ("unavailable", "needs no_such_module"),
    "inductor-exhaustive": ("unavailable", "runs only on cuda"),
    "disabled": ("failed", "model was not compiled"),
}
SOUND = ["slow", "slowtostart", "lossy", "replacesmodules", "reusesitsoutput"]
CONFIG = """
[backends.disabled]
use = "inductor"
env = { TORCHDYNAMO_DISABLE = "1", API_TOKEN = "hunter2-secret" }
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    backends = ", ".join([*FAULTS, *SOUND])
    arguments = ["--workload", "toy", "--device", "cpu", "--samples", "7", "--backends", backends]
    return bench(tmp_path_factory.mktemp("faults"), *arguments, config=CONFIG)


@pytest.mark.parametrize("backend", FAULTS)
def test_fault_is_reported_with_its_cause(run, backend):
    status, cause = FAULTS[backend]
    row = run.rows[backend]
    assert row["status"] == status
    assert cause in row["reason"]
    assert f"{backend} ({status})" in run.stdout
    if status != "inaccurate":
        figures = ("step", "speedup", "compile_s", "error", "peak_memory_bytes")
        assert [row[key] for key in figures] == [None] * len(figures)


def test_death_of_a_worker_that_was_not_forked(tmp_path):
    arguments = "--workload toy --device cpu --samples 2 --backends exits,crashes,killed"
    run = bench(tmp_path, *arguments.split(), command=COMMAND)
    for backend in ("exits", "crashes", "killed"):
        assert FAULTS[backend][1] in run.rows[backend]["reason"]
    assert "planted_bench/backends.py" in (run.out / run.rows["crashes"]["log"]).read_text()


def test_other_rows_survive_and_the_exit_status_says_that_some_failed(run):
    for backend in ["eager", *SOUND]:
        assert len(run.ok(backend)["step"]["samples_ms"]) == 7
    assert run.status == 1


def test_log_holds_the_traceback_even_of_a_crash(run):
    for backend in ("raises", "crashes"):
        assert "planted_bench/backends.py" in (run.out / run.rows[backend]["log"]).read_text()


def test_wrong_backends_never_win_and_lossy_ones_win_apart(run):
    verdict = run.results["verdict"]
    fastest, ties, too_noisy = verdict["lossless"].values()
    assert not {fastest, *ties, *too_noisy} & {*FAULTS, "lossy"}
    assert verdict["lossy"] == {"fastest": "lossy", "ties": [], "too_noisy": []}
    assert run.ok("lossy")["error"] == pytest.approx(0.05, rel=1e-3)
    assert verdict["text"] in [" ".join(each.split()) for each in run.stdout.split("\n\n")[-2:]]


def test_slow_backend_is_slow_and_never_pays_off(run):
    row = run.ok("slow")
    assert row["step"]["median_ms"] >= 50
    assert row["pipeline"]["median_ms"] >= 3 * 50
    eager = run.ok("eager")
    assert row["speedup"] == pytest.approx(eager["step"]["median_ms"] / row["step"]["median_ms"])
    assert row["speedup_ci95"][1] < 1
    assert row["break_even_generations"] is None
    assert row["pipeline_speedup"] == pytest.approx(
        eager["pipeline"]["median_ms"] / row["pipeline"]["median_ms"]
    )
    assert row["targets"]["model"]["in_generation"]["median_ms"] >= 3 * 50


def test_eagers_figures_are_stored_once_and_each_row_has_its_drift(run):
    eager, slow = run.ok("eager"), run.ok("slow")
    assert "baseline" not in slow
    assert slow["drift"] == pytest.approx(slow["eager_step_ms"][0] / eager["eager_step_ms"][0])
    assert slow["drift"] != eager["drift"] == 1
    assert [
        "reference" in run.rows[name]["phases_s"] for name in ("eager", "slow", "disabled")
    ] == [
        True,
        False,
        True,  # its own variables may change eager
    ]
    assert sorted(path.name for path in (run.out / "jobs").iterdir())[0] == "01-eager"


def test_compile_time_runs_until_calls_are_at_full_speed(run):
    row = run.ok("slowtostart")
    assert 1.45 < row["targets"]["model"]["compile_s"] <= row["compile_s"]
    assert row["compile_s"] <= row["phases_s"]["compile"] + row["phases_s"]["warm-up"]


def test_importing_the_backend_is_compile_time(run):
    assert run.rows["meddles"]["compile_s"] >= 1


def test_flops_and_shapes_are_the_real_ones(run):
    row = run.ok("slow")
    assert row["flops"] == 4 * 2 * 8 * 64 * 64
    assert row["tflops"] == pytest.approx(row["flops"] / (row["step"]["median_ms"] / 1e3) / 1e12)
    assert row["peak_share"] is None
    model = row["targets"]["model"]
    assert model["inputs"] == {"input": "float32[8, 64]"}
    assert (model["calls_per_generation"], model["inputs_checked"]) == (3, 6)
    assert row["pipeline_flops"] == 3 * row["flops"]


def test_doubtful_rows_carry_warnings(run):
    assert any("ran eagerly" in warning for warning in run.ok("slow")["warnings"])
    assert not run.ok("slow")["targets"]["model"]["compiled"]
    assert any("overwrites" in warning for warning in run.ok("reusesitsoutput")["warnings"])
    assert not any("overwrites" in warning for warning in run.ok("slow")["warnings"])


def test_messages_stay_text_on_the_terminal(run):
    assert "[red]planted[/red] \\x1b[2J fault" in run.stdout
    assert "\x1b" not in run.stdout + run.stderr


def test_piped_progress_is_plain_lines(run):
    assert any(line.endswith(" slow: compile") for line in run.stderr.splitlines())


def test_values_of_env_tables_are_stored_nowhere(run):
    stored = b"".join(file.read_bytes() for file in run.out.rglob("*") if file.is_file())
    assert b"API_TOKEN" in stored
    assert b"hunter2" not in stored


def test_result_is_strict_json_that_loads_back(run):
    json.loads((run.out / "results.json").read_text(), parse_constant=pytest.fail)
    assert [row.backend for row in load_run(run.out).results] == list(run.rows)
