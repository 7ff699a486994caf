import json

import pytest

from bench_backends import BenchError
from bench_backends.core.results.model import Run
from bench_backends.core.results.store import as_json, claim_folder, load_run, save_run
from support import ROOT, pipeline_row, row, sampled, timing


def test_round_trip(tmp_path):
    run = Run(results=[row("eager", 100), row("灯塔", 80, warnings=["careful"])])
    save_run(run, tmp_path)
    assert load_run(tmp_path) == run


def test_eagers_figures_are_stored_once_and_are_every_rows_baseline(tmp_path):
    rows = [pipeline_row("eager", 987.654), pipeline_row("a", 500, eager=987.654)]
    save_run(Run(results=rows), tmp_path)
    assert (tmp_path / "results.json").read_text().count('"median_ms": 987.654') == 1
    assert load_run(tmp_path)["a"].baseline.pipeline == rows[0].pipeline


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("tests/fixtures/schema-1*.json")), ids=lambda f: f.name
)
def test_a_result_of_schema_1_keeps_all_that_it_stored_and_gains_its_drift(file):
    run = load_run(file)
    assert_holds(json.loads(as_json(run)), json.loads(file.read_text()))
    eager, other, *_ = run
    assert other.drift == pytest.approx(other.baseline.step.median_ms / eager.step.median_ms, 0.01)


def test_failed_save_keeps_the_previous_file(tmp_path):
    run = Run(results=[row("eager", 100)])
    save_run(run, tmp_path)
    with pytest.raises(ValueError, match="JSON"):
        save_run(Run(results=[row("eager", 100, error=float("nan"))]), tmp_path)
    assert load_run(tmp_path) == run


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"schema": 1, "resu', "damaged"),
        ('{"schema": 1, "results": [{}]}', "damaged: results.0.id"),
        ('{"schema": 1, "results": []}', "no rows"),
        ('{"schema": 3, "results": []}', "upgrade"),
        ("[]", "no schema"),
    ],
)
def test_unreadable_result(tmp_path, content, message):
    (tmp_path / "results.json").write_text(content)
    with pytest.raises(BenchError, match=message):
        load_run(tmp_path)


@pytest.mark.parametrize("figure", ["step", "pipeline"])
def test_a_baseline_of_no_time_is_damage(tmp_path, figure):
    damaged = row("a", 80)
    setattr(damaged.baseline, figure, timing(0))
    save_run(Run(schema=1, results=[damaged]), tmp_path)
    with pytest.raises(BenchError, match="a has a figure that is not above zero"):
        load_run(tmp_path)


def test_runs_that_start_together_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({claim_folder(None) for _ in range(3)}) == 3
    claim_folder(tmp_path / "named")
    with pytest.raises(BenchError, match="already holds a run"):
        claim_folder(tmp_path / "named")


def test_a_stored_result_of_schema_1_opens_whole():
    """Never regenerate that file: it stands for what users have on their disks."""
    file = ROOT / "tests/fixtures/schema-1.json"
    run = load_run(file)
    assert (run["inductor"].flops, round(run["inductor"].step.median_ms, 1)) == (
        74_384_653_418_496,
        128.4,
    )
    assert_holds(json.loads(as_json(run)), json.loads(file.read_text()))


def assert_holds(loaded, stored):
    if isinstance(stored, dict):
        for key in stored:
            assert_holds(loaded[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(loaded, stored, strict=True):
            assert_holds(*pair)
    else:
        assert loaded == stored


def test_a_stored_result_gets_the_speed_up_of_its_own_generations():
    run = load_run(ROOT / "tests/fixtures/schema-1.json")
    assert run["inductor"].pipeline_speedup == pytest.approx(866.1 / 679.3, abs=1e-3)
    assert run["inductor"].pipeline_speedup_ci95 == pytest.approx((1.188, 1.368), abs=2e-3)
    assert run["eager"].pipeline_speedup == 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"pipeline_speedup": 0}, "not above zero"),
        ({"pipeline_speedup_ci95": (-1, 2)}, "not above zero"),
        ({"pipeline_speedup_ci95": None}, "only one of"),
        ({"outside_targets_ms": -1}, "below zero"),
        ({"pipeline_flops": -1}, "below zero"),
        ({"inside": {"unet": 0}}, "not above zero"),
        ({"inside": {"unet": sampled(1, 2), "decode": sampled(1, 2, 3)}}, "different generations"),
    ],
)
def test_unsound_figures_of_a_generation_are_damage(tmp_path, damage, message):
    damaged = pipeline_row("a", 800, inside=damage.get("inside"))
    vars(damaged).update({key: value for key, value in damage.items() if key != "inside"})
    save_run(Run(results=[damaged]), tmp_path)
    with pytest.raises(BenchError, match=message):
        load_run(tmp_path)
