"""Workers that do their imports before their turn. A GPU's slot runs them on the CPU here."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import bench_backends as bb
from bench_backends.core.planning.planner import Planner
from bench_backends.core.processes import process
from bench_backends.core.processes.workers import Standby, WorkerSpec
from bench_backends.core.protocol import Gpu
from bench_backends.core.running import slots
from support import PLANTED, is_running, planted_environment, wait_until

PLUGIN = """
import gc, os, pathlib, torch
pathlib.Path("imported").write_text(str(os.getpid()))
{on_import}
def check(options):
    frozen = not any(each is globals() for each in gc.get_objects())
    return [str(os.getpid()), str(frozen)]
"""
CHECK = {"factory": "early:check", "options_type": "builtins:dict", "options": {}}
SPEC = WorkerSpec(mode="probe", packages=["early"], imports=["early:check"])
TOY = {"workload": "toy", "samples": 2, "generations": 2, "out": "out"}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(PLANTED)
    monkeypatch.setenv("PYTHONPATH", str(PLANTED), prepend=os.pathsep)
    monkeypatch.setenv("BENCH_BACKENDS_LOCKS", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    assert not list(tmp_path.glob("bench-*/lent"))


@pytest.fixture
def standby():
    with closing(Standby()) as made:
        yield made


def start(standby, on_import=""):
    Path("early.py").write_text(PLUGIN.format(on_import=on_import))
    standby.start(SPEC)
    wait_until(lambda: Path("imported").exists() and Path("imported").read_text())
    return int(Path("imported").read_text())


def ask(standby, spec=SPEC, recipe=CHECK, timeout_s=60):
    with standby.take(spec) as worker:
        request = {"gpus": [], "checks": [{"key": "", "factory_ref": recipe}]}
        assert worker.run(request, Path(), timeout_s) == 0
    [[pid, is_frozen]] = json.loads(Path("outcome.json").read_text())["answers"]
    return int(pid), is_frozen == "True"


@pytest.mark.slow
def test_waiting_process_takes_the_request_and_borrows_its_other_packages(standby):
    pid = start(standby, "print('said on import')")
    Path("late.py").write_text("from early import check")
    spec = replace(SPEC, packages=["early", "late"])
    assert ask(standby, spec, CHECK | {"factory": "late:check"}) == (pid, True)
    assert "said on import" in Path("worker.log").read_text()


def test_model_that_is_built_on_import_is_not_frozen(standby):
    pid = start(standby, "model = torch.nn.Linear(1, 1)")
    assert ask(standby) == (pid, False)


@pytest.mark.parametrize(
    "change",
    [
        {"python": sys.executable},
        {"variables": {"CUDA_VISIBLE_DEVICES": "1"}},
        {"options": {"token": "opensesame"}},
        {"imports": ["another:workload"]},
    ],
)
def test_process_that_does_not_fit_is_ended(standby, change):
    pid = start(standby)
    with standby.take(replace(SPEC, **change)):
        assert not is_running(pid)


@pytest.mark.parametrize(
    ("on_import", "said"),
    [
        (
            "torch.cuda.is_initialized = torch.cuda.device_count = lambda: 1\n"
            "torch._C._cuda_hasPrimaryContext = lambda index: True",
            "its imports took up the GPU",
        ),
        ("if not os.path.exists('job'): raise ImportError('not yet')", "ImportError: not yet"),
        ("if not os.path.exists('job'): os.kill(os.getpid(), 9)", "was killed by SIGKILL"),
    ],
)
def test_process_that_cannot_wait_is_replaced_and_is_the_last(standby, on_import, said):
    pid = start(standby, on_import)
    wait_until(lambda: not is_running(pid))
    Path("job").touch()
    assert ask(standby)[0] != pid
    assert said in Path("worker.log").read_text()
    standby.start(SPEC)
    assert not list(Path().glob("bench-*"))


def test_waiting_process_ends_with_a_killed_parent(tmp_path):
    Path("early.py").write_text(PLUGIN.format(on_import=""))
    script = (
        "from bench_backends.core.processes.workers import Standby, WorkerSpec\n"
        f"(standby := Standby()).start({SPEC!r}); input()"
    )
    variables = planted_environment(TMPDIR=str(tmp_path))
    with subprocess.Popen([sys.executable, "-c", script], env=variables, stdin=-1) as parent:
        wait_until(lambda: Path("imported").exists() and Path("imported").read_text())
        parent.send_signal(signal.SIGKILL)
    wait_until(lambda: not is_running(int(Path("imported").read_text())))


@pytest.fixture
def started(monkeypatch):
    """The processes of a run on a large host with one GPU, and whether each was started ahead."""
    monkeypatch.setattr(slots, "usable_cores", lambda: 16)
    monkeypatch.setattr(slots, "_local_gpus", lambda _: [Gpu("A", 0, 0, "uuid")])
    plan, begin, found = Planner.plan, process.Child.__init__, []
    monkeypatch.setattr(Planner, "plan", lambda self, _: plan(self, None))

    def noting(self, command, env):
        begin(self, command, env)
        found.append((command[3] + (" ahead" if command[4:] else ""), self._process.pid))
        assert not any("backends:" in name for name in command[4:])

    monkeypatch.setattr(process.Child, "__init__", noting)
    yield lambda: [kind for kind, _ in found]
    assert not any(psutil.pid_exists(pid) for _, pid in found)


@pytest.mark.slow
def test_each_worker_on_a_gpu_is_started_ahead_with_its_own_variables(started):
    config = {"backends": {"own": {"use": "honest", "env": {"ATEN_OWN": "1"}}}}
    run = bb.compare(["own", "honest"], config=config, **TOY)
    assert [row.status for row in run] == ["ok"] * 3
    assert ["ATEN_OWN" in row.environment["variables"] for row in run] == [False, True, False]
    assert started() == ["probe ahead", *["job ahead"] * 3]


@pytest.mark.slow
def test_only_the_first_worker_on_a_cpu_is_started_ahead(started, monkeypatch):
    monkeypatch.setattr(slots, "_local_gpus", lambda _: [])
    bb.compare(["honest"], **TOY)
    assert started() == ["probe ahead", "job ahead", "job"]


def test_nothing_is_started_ahead_without_spare_cores(started, monkeypatch):
    monkeypatch.setattr(slots, "usable_cores", lambda: 3)
    bb.compare(["eager"], repeats=2, **TOY)
    assert started() == ["job", "job"]


def test_checks_run_in_the_process_that_was_started_for_them(started):
    bb.compare(["inductor"], "flux-tiny", dry_run=True)
    assert started() == ["probe ahead"]


@pytest.mark.slow
def test_tune_starts_its_workers_ahead_and_ctrl_c_ends_the_one_that_waits(started):
    def interrupt(news):
        if news.backend not in (None, "", "eager") and news.status:
            raise KeyboardInterrupt

    with pytest.raises(bb.Interrupted):
        bb.tune(backends=["honest"], on_progress=interrupt, **TOY)
    assert started() == ["probe ahead", *["job ahead"] * 3]
