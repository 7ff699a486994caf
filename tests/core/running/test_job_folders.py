"""Runs whose workers are real processes, with a script in place of the benchmark and of torch."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from bench_backends import ConfigError, compare
from bench_backends.core.planning import checking
from bench_backends.core.protocol import Outcome, ProbeReport
from bench_backends.core.results.figures import Figures
from support import timing, wait_until

INTERPRETER = """#!{python}
import json, os, sys, time, types
from bench_backends.core.worker import __main__ as worker

def run_benchmark(job, folder, phases, outcome):
    vars(outcome).update(json.loads({outcome!r}))
    {work}

sys.modules["bench_backends.core.worker.benchmark"] = types.SimpleNamespace(
    run_benchmark=run_benchmark
)
worker.job_imports = lambda workload: []
worker.main(*sys.argv[3:])
"""
JOB = Path("out/jobs/01-eager")
TATTLE = "print(os.environ['LICENCE'], job.workload.options['prompt'].partition('=')[2])"
WITH_SECRETS = {
    "run": {"workload": "flux-tiny", "backends": "eager", "device": "cpu", "out": "out"},
    "workload": {"prompt": "https://host/a.png?token=opensesame"},
    "backends": {"eager": {"python": "./python", "env": {"LICENCE": "f0r-your-eyes"}}},
}


def worker_does(work):
    figures = Figures(step=timing(1))
    outcome = json.dumps(asdict(Outcome(measured=figures)))
    Path("python").write_text(INTERPRETER.format(python=sys.executable, outcome=outcome, work=work))
    Path("python").chmod(0o755)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "probe", lambda *_, **__: ProbeReport())
    monkeypatch.chdir(tmp_path)
    worker_does("pass")


def run(env=None, **settings):
    config = {"backends": {"eager": {"python": "./python", "env": env or {}}}}
    return compare("eager", "flux-tiny", config=config, device="cpu", out="out", **settings)


def put(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("mine")
    return Path(name)


def files_with_secrets():
    files = [file for file in Path().rglob("*") if file.is_file()]
    return [f for f in files if any(s in f.read_bytes() for s in (b"f0r-your", b"opensesame"))]


@pytest.mark.parametrize("settings", [{}, {"resume": True}, {"dry_run": True}])
@pytest.mark.parametrize("name", ["report.html", ".lock"])
def test_users_file_in_the_output_folder_is_not_overwritten(name, settings):
    file = put(f"out/{name}")
    with pytest.raises(ConfigError, match=f"would overwrite out/{name}"):
        run(**settings)
    assert (file.read_text(), list(Path("out").iterdir())) == ("mine", [file])


def test_resuming_replaces_its_own_page_and_no_other():
    run(budget=1e-9)
    before = Path("out/report.html").read_text()
    run(resume=True)
    assert Path("out/report.html").read_text() != before
    page = put("out/report.html")
    with pytest.raises(ConfigError, match="would overwrite"):
        run(resume=True)
    assert page.read_text() == "mine"


def test_page_that_appears_during_a_run_is_left_alone():
    finished = run(on_progress=lambda news: news.status and put("out/report.html"))
    assert Path("out/report.html").read_text() == "mine"
    assert "was left alone" in finished.warnings[-1]


def test_resuming_clears_away_only_what_a_run_wrote():
    worker_does("raise ValueError")
    run()
    (JOB / "outcome.json").unlink()
    names = ["01-eager/notes", "01-eager/.a.partial", "07-mine/job.json", ".notes.partial"]
    files = [put(f"out/jobs/{name}") for name in names]
    worker_does("pass")
    assert run(resume=True)["eager"].status == "ok"
    assert [file.read_text() for file in files] == ["mine"] * 4


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("outcome.json", lambda text: text[:40]),
        ("outcome.json", lambda _: "[" * 10**5),
        ("outcome.json", lambda text: text.replace('"compile_s": null', '"compile_s": NaN')),
        ("outcome.json", lambda text: text.replace('"median_ms": 1', '"median_ms": 0')),
        ("outcome.json", lambda _: "{}"),
        ("ticket.json", lambda _: '{"row": [], "repeat": 1}'),
        ("ticket.json", lambda text: text.replace('"repeat": 1', '"repeat": null')),
    ],
)
def test_damaged_job_is_named_and_the_results_stay(name, damage):
    run()
    before = Path("out/results.json").read_text()
    (JOB / name).write_text(damage((JOB / name).read_text()))
    with pytest.raises(ConfigError, match=f"cannot resume: {JOB}.* is damaged"):
        run(resume=True)
    assert Path("out/results.json").read_text() == before


def test_damaged_phases_cost_only_a_warning():
    worker_does("print('junk', file=(folder / 'events.jsonl').open('a'), flush=True)")
    for row in (run()["eager"], run(resume=True)["eager"]):
        assert (row.status, "events.jsonl is damaged" in row.warnings[0]) == ("ok", True)


def test_worker_that_leaves_a_damaged_outcome_costs_only_its_row():
    worker_does("(folder / 'outcome.json').write_text('{'); os._exit(0)")
    row = run()["eager"]
    assert (row.status, "outcome.json is damaged" in row.reason) == ("failed", True)


@pytest.mark.parametrize(
    ("death", "runs_again"),
    [
        ("bytearray(2**60)", True),
        ("os.kill(os.getpid(), 9)", True),
        ("raise ValueError('compiling failed') from OSError(24, 'no words of the system')", True),
        ("print('libgomp: Thread creation failed:', os.strerror(11)); os._exit(1)", True),
        ("raise ValueError('wrong shape')", False),
        ("os.kill(os.getpid(), 15)", False),
    ],
)
def test_only_a_job_that_died_of_the_machines_limits_runs_again(death, runs_again):
    worker_does(death)
    assert run()["eager"].status == "failed"
    worker_does("pass")
    assert run(resume=True)["eager"].status == ("ok" if runs_again else "failed")
    assert len(list(Path("out/jobs").iterdir())) == 1


def test_full_quota_stops_the_run_as_a_full_disk_does():
    worker_does("import errno; raise OSError(errno.EDQUOT, '')")
    with pytest.raises(OSError, match=r"(?i)quota exceeded.*free some space"):
        run()
    worker_does("pass")
    assert run(resume=True)["eager"].status == "ok"


def test_job_that_timed_out_runs_again_only_with_more_time():
    worker_does("time.sleep(60)")
    run(timeout=0.2)
    worker_does("pass")
    assert run(resume=True, timeout=0.2)["eager"].phases_s["imports"] >= 0.2
    assert JOB.exists()
    assert run(resume=True, timeout=60)["eager"].status == "ok"


def test_repeats_on_different_weights_are_pointed_out():
    worker_does("outcome.model = {'fingerprint': folder.name}")
    assert run(repeats=2)["eager"].warnings == ["its repeats ran on different weights"]


def test_secret_is_hidden_before_a_long_message_is_cut():
    worker_does("raise ValueError('.' * 378 + os.environ['LICENCE'] + '.' * 99)")
    assert ".***." in compare(config=WITH_SECRETS)["eager"].reason
    assert files_with_secrets() == []


def test_killed_run_leaves_no_secret_and_no_temporary_folder(tmp_path):
    worker_does(f"while True: {TATTLE}; time.sleep(0.001)")
    script = f"""
import bench_backends as bb
from bench_backends.core.planning import planner
planner.check_in_this_environment = lambda *_: None
bb.compare(config={WITH_SECRETS})
"""
    log, variables = JOB / "worker.log", os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], env=variables) as parent:
        try:
            wait_until(lambda: log.exists() and log.read_text())
        finally:
            parent.send_signal(signal.SIGKILL)
    wait_until(lambda: not list(Path().glob("bench-*")))
    assert (log.read_text().startswith("*** ***\n"), files_with_secrets()) == (True, [])
