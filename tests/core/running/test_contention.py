"""A run on a CPU that is in use has OpenMP's threads sleep while they wait."""

from pathlib import Path

import pytest

import bench_backends as bb
from bench_backends.core.running import contention
from bench_backends.core.running.contention import Contention
from support import PLANTED


@pytest.mark.parametrize(
    ("variables", "cores_taken", "is_passive"),
    [
        ({"OMP_NUM_THREADS": "4"}, 1, True),
        ({"OMP_NUM_THREADS": "4"}, 0.1, False),
        ({"OMP_NUM_THREADS": "2"}, 2, False),
        ({"OMP_NUM_THREADS": "1"}, 4, False),
        ({"OMP_NUM_THREADS": "4", "GOMP_SPINCOUNT": "5"}, 1, False),
    ],
)
def test_threads_sleep_only_if_they_lack_cores(monkeypatch, variables, cores_taken, is_passive):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(contention, "_SHORTEST_WATCH_S", 0)
    watch = Contention()
    watch._cores, watch._start = range(4), watch._start - 1000
    watch._others_s = lambda: watch._others_at_start_s + 1000 * cores_taken
    assert watch.calls_for_passive_waiting() == is_passive


@pytest.mark.slow
def test_choice_holds_on_resuming_and_is_no_variable_of_the_users(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(
        "import os\nprint('waits', os.getenv('OMP_WAIT_POLICY'))\n"
        + (PLANTED / "troubled.py").read_text()
    )
    config = {"backends": {"own": {"use": "eager", "env": {"GOMP_SPINCOUNT": "5"}}}}
    settings = {"config": config, "device": "cpu", "samples": 2, "out": "out", "resume": True}
    monkeypatch.setattr(Contention, "calls_for_passive_waiting", lambda _: True)
    bb.compare("own", "model.py:build", budget=1e-9, **settings)
    monkeypatch.setattr(Contention, "calls_for_passive_waiting", lambda _: False)
    eager, own = bb.compare("own", "model.py:build", **settings)
    assert "waits PASSIVE" in Path("out", eager.log).read_text()
    assert "waits None" in Path("out", own.log).read_text()
    assert eager.environment["passive_waiting"]
    assert "OMP_WAIT_POLICY" not in eager.environment["variables"]
