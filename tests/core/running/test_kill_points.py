"""A kill can come between any two changes to a run's folder. Every such state must resume."""

import os
import shutil
import threading
from contextlib import contextmanager

import pytest

import bench_backends as bb
from support import PLANTED

CHANGES = ("mkdir", "rename", "replace", "unlink", "rmdir", "fsync")


def contents(folder):
    return frozenset(path.relative_to(folder) for path in folder.rglob("*"))


class States:
    """A copy of each different state that a watched folder passes through."""

    def __init__(self, store):
        self.copies, self._store, self._seen = [], store, set()
        self._copying = threading.local()

    @contextmanager
    def of(self, folder):
        with pytest.MonkeyPatch.context() as patch:
            for name in CHANGES:
                patch.setattr(os, name, self._then_copy(getattr(os, name), folder))
            yield

    def _then_copy(self, change, folder):
        def changed(*args, **kwargs):
            change(*args, **kwargs)
            if not getattr(self._copying, "now", False) and contents(folder) not in self._seen:
                self._copying.now = True
                self._seen.add(contents(folder))
                self.copies.append(shutil.copytree(folder, self._store / str(len(self._seen))))
                self._copying.now = False

        return changed


@pytest.mark.slow
def test_every_state_that_a_kill_can_leave_resumes_cleanly(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PLANTED)
    monkeypatch.setenv("PYTHONPATH", str(PLANTED), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "disk-is-full").touch()
    states = States(tmp_path / "states")

    def resume(out, **settings):
        settings |= {"device": "cpu", "samples": 2, "keep_compiled": False, "resume": True}
        with states.of(out):
            return bb.compare(["saves", "fillsthedisk"], "toy", out=out, **settings)

    with pytest.raises(OSError, match="No space left"):
        resume(tmp_path / "out")
    measured = {row.backend: row.step for row in bb.load_results(tmp_path / "out")}

    kept_counts = set()
    for out in states.copies:  # resuming can be killed too, so the list grows on the way
        finished = {file.parent.name for file in out.glob("jobs/0*/outcome.json")}
        finished -= {"03-fillsthedisk"}
        run = resume(out, budget=1e-9)  # too short to start a worker
        assert {job.name for job in out.glob("jobs/*")} == finished
        assert not list(out.rglob(".*.partial"))
        assert all(len(contents(saved)) == 2 for saved in out.glob("jobs/*/compiled"))
        assert {row.backend: row.step for row in run if row.status != "skipped"} == {
            name: measured[name] for name in (job.partition("-")[2] for job in finished)
        }
        kept_counts.add(len(finished))
    assert kept_counts == {0, 1, 2}
