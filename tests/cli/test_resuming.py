"""Sweeps that are killed, run out of disk or run out of time."""

import json
import re
import shutil
import subprocess

import pytest

from support import (
    PLANTED,
    WARM_COMMAND,
    bench,
    command,
    is_running,
    planted_environment,
    register,
    wait_until,
)

pytestmark = pytest.mark.slow

TOY = ["--workload", "toy", "--device", "cpu", "--samples", "2"]
SWEEP = f"""
[run]
workload = "{PLANTED}/troubled.py:build"
backends = ["counted"]
device = "cpu"
samples = 2

[sweep]
height = [1, 2, 3]
"""


def finished(out):
    rows = json.loads((out / "results.json").read_text())["results"]
    return {row["id"]: row["step"]["samples_ms"] for row in rows if row["status"] == "ok"}


def test_sweep_killed_at_several_points_measures_each_row_once(tmp_path):
    (tmp_path / "bench.toml").write_text(SWEEP)
    out, tally, hold = tmp_path / "out", tmp_path / "tally", tmp_path / "tally.hold"
    kept = {}

    def kill_when(condition):
        arguments = [*WARM_COMMAND, "--out", "out", "--resume"]
        variables = planted_environment(PLANTED_TALLY=str(tally), TMPDIR=str(tmp_path))
        with subprocess.Popen(arguments, cwd=tmp_path, env=variables) as parent:
            wait_until(condition)
            parent.kill()
        assert finished(out).items() >= kept.items()
        kept.update(finished(out))

    kill_when((out / "results.json").exists)
    hold.touch()
    kill_when(lambda: tally.exists() and tally.read_text())  # in the middle of a backend's worker
    wait_until(lambda: not is_running(int(tally.read_text().split()[0])), seconds=10)
    hold.unlink()
    kill_when(lambda: list(out.glob("jobs/*counted/outcome.json")))  # before the parent saves it
    kill_when(lambda: len(finished(out)) >= 4)

    run = bench(tmp_path, "--resume", PLANTED_TALLY=str(tally))
    assert (run.status, len(finished(out)), len(kept) >= 4) == (0, 6, True)
    assert finished(out).items() >= kept.items()
    assert [line.split()[1] for line in tally.read_text().splitlines()] == ["1", "1", "2", "3"]
    assert len(list(out.glob("jobs/*"))) == 6
    assert "Step time over height" in (out / "report.html").read_text()

    before = (out / "results.json").read_bytes()
    assert "already holds a run" in bench(tmp_path, "--dry-run").stderr
    assert "resuming skips the jobs" in bench(tmp_path, "--dry-run", "--resume").stderr
    assert "Resuming after 6 finished jobs" in bench(tmp_path, "--resume", "--timeout", "99").stderr
    assert json.loads(before)["results"] == run.results["results"]
    for change, words in (
        (["--samples", "3"], "run.samples was 2, and is now 3"),
        (["--samples", "3", "--dry-run"], "run.samples was 2, and is now 3"),
        (["--set", "backends.counted.env.TORCH_LOGS=x"], "TORCH_LOGS was added"),
    ):
        refused = bench(tmp_path, "--resume", *change)
        assert (refused.status, words in refused.stderr) == (2, True), refused.stderr
    refused = bench(tmp_path, "--resume", DIFFUSERS_ATTN_BACKEND="_native_math")
    assert "DIFFUSERS_ATTN_BACKEND was unset" in refused.stderr
    stored = run.results
    stored["setup"]["torch"] = "1.0"
    (out / "results.json").write_text(json.dumps(stored))
    assert "torch was '1.0', and is now" in bench(tmp_path, "--resume").stderr


def test_full_disk_stops_the_run_and_costs_no_row(tmp_path):
    arguments = [*TOY, "--backends", "fillsthedisk"]
    (tmp_path / "disk-is-full").touch()
    run = bench(tmp_path, *arguments)
    assert (run.status, "No space left on device" in run.stderr, "--resume" in run.stderr) == (
        1,
        True,
        True,
    )
    eager = run.ok("eager")
    (tmp_path / "disk-is-full").unlink()
    # Now it is the result itself that cannot be written.
    (run.out / ".results.json.partial").symlink_to("/dev/full")
    assert "No space left on device" in bench(tmp_path, *arguments, "--resume").stderr
    assert run.ok("eager") == eager
    assert bench(tmp_path, *arguments, "--resume").status == 0
    assert run.ok("eager") == eager


def test_budget_ends_a_worker_and_says_what_it_left_out(tmp_path):
    arguments = [*TOY, "--backends", "hangs,honest"]
    run = bench(tmp_path, *arguments, "--budget", "30", PLANTED_PIDS=str(tmp_path / "pids"))
    assert [row["status"] for row in run.rows.values()] == ["ok", "skipped", "skipped"]
    assert "the budget ran out" in run.rows["hangs"]["reason"]
    assert re.search(r"honest \(skipped\).*budget", run.stdout)
    assert run.status == 0

    # As if it had had this budget to itself; how much eager left it depends on the machine.
    stored, hangs = run.results, run.rows["hangs"]["id"]
    assert 0 < stored["cut_short_s"][hangs] < 31
    (run.out / "results.json").write_text(json.dumps(stored | {"cut_short_s": {hangs: 600}}))
    resumed = [*WARM_COMMAND, *arguments, "--out", "out", "--budget", "600", "--resume"]
    variables = planted_environment(PLANTED_PIDS=str(tmp_path / "pids"))
    with subprocess.Popen(resumed, cwd=tmp_path, env=variables, stderr=subprocess.PIPE) as parent:
        try:
            wait_until(lambda: run.rows["honest"]["status"] == "ok")
        finally:
            parent.terminate()
        assert b"hangs goes last: it was cut short after 600 s" in parent.stderr.read()
    assert run.results["cut_short_s"] == {hangs: 600}


def test_dry_run_prints_the_plan_and_touches_nothing(tmp_path):
    (tmp_path / "bench.toml").write_text(SWEEP)
    done = command("--dry-run", "--repeats", "2", cwd=tmp_path, COLUMNS="200")
    assert (done.returncode, done.stdout.count("[height=3]")) == (0, 2)
    assert "6 rows, 12 workers" in done.stdout
    done = command("--dry-run", "--repeats", "2", "--set", "backends.eager.repeats=1", cwd=tmp_path)
    assert "6 rows, 9 workers" in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["bench.toml"]


def test_secrets_reach_no_file_and_no_terminal(tmp_path):
    config = """
        run = { workload = "flux-tiny", device = "cpu", samples = 2, backends = ["tattles"] }
        workload = { prompt = "a sign that reads 0ne-of-a-kind", steps = 1 }
        backends.tattles.env.LICENCE = "f0r-your-eyes"
    """
    run = bench(tmp_path, config=config, MY_API_KEY="0ne-of-a-kind")
    assert "RuntimeError: *** *** https://***@host/x" in run.rows["tattles"]["reason"]
    everything = b"".join(file.read_bytes() for file in run.out.rglob("*") if file.is_file())
    for secret in ("0ne-of-a-kind", "f0r-your-eyes", "pa55w0rd"):
        assert secret not in everything.decode(errors="replace") + run.stdout + run.stderr


def test_resume_leaves_the_users_folders_alone_and_retries_a_row_on_request(tmp_path):
    arguments = [*TOY, "--backends", "wrong", "--resume"]
    mine = tmp_path / "out/jobs/07-mine"
    mine.mkdir(parents=True)
    assert bench(tmp_path, *arguments).status == 2
    mine.rmdir()
    run = bench(tmp_path, *arguments)
    (mine / "data").mkdir(parents=True)
    (run.out / "jobs/02-wrong/outcome.json").unlink()
    assert bench(tmp_path, *arguments).rows["wrong"]["log"] == "jobs/08-wrong/worker.log"
    assert (mine / "data").exists()

    shutil.rmtree(run.out / "jobs/01-eager")
    for flags in (["--dry-run"], []):
        assert "the files of eager are gone" in bench(tmp_path, *arguments, *flags).stderr


def test_resume_refuses_edited_code_in_one_of_two_files_of_the_same_name(tmp_path):
    code = "import torch\ndef build(): return torch.nn.Linear(8, 8), torch.randn(8)\n"
    for folder in (tmp_path / "v1", tmp_path / "v2"):
        folder.mkdir()
        (folder / "model.py").write_text(code)
    config = 'sweep.workload = ["v1/model.py:build", "v2/model.py:build"]'
    arguments = ["--device", "cpu", "--backends", "eager", "--budget", "0.1", "--resume"]
    assert bench(tmp_path, *arguments, config=config).status == 0
    (tmp_path / "v1/model.py").write_text(code.replace("8", "9"))
    refused = bench(tmp_path, *arguments)
    assert (refused.status, "the code in model.py" in refused.stderr) == (2, True)


WRAPPER = """
from bench_backends import BackendSpec, hookimpl

@hookimpl
def bench_resolve_backend(name):
    if name == "wrapped":
        return BackendSpec(name, "bench_backends.backends.eager:Eager", requires=("gemms",))
"""


def install(site, distribution, version, module, code=""):
    register(site, distribution, module, version, is_plugin=bool(code))
    (site / f"{module}.py").write_text(code)


def test_resume_holds_a_plugin_and_the_library_that_it_wraps_to_their_versions(tmp_path):
    site = tmp_path / "site"

    def resume():
        arguments = [*TOY, "--backends", "wrapped", "--budget", "0.1", "--resume"]
        return bench(tmp_path, *arguments, PYTHONPATH=f"{site}:{PLANTED}")

    install(site, "wrapper", "1", "wrapper", WRAPPER)
    assert "fast_gemms" not in resume().results["setup"]
    # Installing what a row lacked mixes no figures.
    install(site, "fast_gemms", "0.17", "gemms")
    run = resume()
    assert (run.status, run.results["setup"]["fast_gemms"]) == (0, "0.17")

    install(site, "wrapper", "2", "wrapper", WRAPPER)
    install(site, "fast_gemms", "0.18", "gemms")
    refused = resume()
    message = " ".join(refused.stderr.split())
    assert refused.status == 2
    assert "wrapper was '1', and is now '2'" in message
    assert "fast_gemms was '0.17', and is now '0.18'" in message
