"""Several devices at once. With no GPU here, slots that run real workers on the CPU stand in."""

import threading

import pytest

from bench_backends import BenchError, Run, compare
from bench_backends.core.config.settings import parse_config
from bench_backends.core.planning.planner import Planner
from bench_backends.core.protocol import Gpu
from bench_backends.core.registry import Registry
from bench_backends.core.results.store import claim_folder
from bench_backends.core.running.gpu_lock import holding_gpu
from bench_backends.core.running.launch import Stopped
from bench_backends.core.running.ledger import Ledger
from bench_backends.core.running.runner import Runner
from bench_backends.core.running.slots import LocalSlot
from support import PLANTED


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_BACKENDS_LOCKS", str(tmp_path))
    return [Gpu(name, 0, index, f"uuid-{name}") for index, name in enumerate(("A", "B"))]


@pytest.mark.slow
def test_cases_run_side_by_side_each_on_one_kind_of_device(tmp_path, gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    (tmp_path / "model.py").write_text(
        "import os\nprint('sees', os.environ['CUDA_VISIBLE_DEVICES'])\n"
        + (PLANTED / "troubled.py").read_text()
    )
    tables = {
        "run": {"workload": f"{tmp_path}/model.py:build", "backends": "twin", "samples": 2},
        "backends": {"twin": {"use": "eager"}},
        "sweep": {"height": [1, 2]},
    }
    plan, out = (
        Planner(parse_config(tables), Registry(), lambda _: None).plan(None),
        claim_folder(tmp_path / "out"),
    )
    news = []

    def note(progress):
        assert threading.current_thread() is caller
        news.append(progress)

    caller = threading.current_thread()
    ledger = Ledger(Run(results=[]), out, Registry())
    ledger.add(plan)
    run = Runner(plan, [LocalSlot(gpu) for gpu in gpus], ledger, tmp_path, note).run()
    assert [row.environment["gpu"] for row in run] == [gpu.uuid for gpu in gpus for _ in range(2)]
    assert [(out / row.log).read_text().splitlines()[0] for row in run.results[1:3]] == [
        "sees 5,7",
        "sees 7",
    ]
    first_end = next(index for index, progress in enumerate(news) if progress.status)
    assert len({progress.backend for progress in news[:first_end]}) == 2


def test_second_run_waits_for_the_gpu_and_not_for_another(gpus):
    def give_up():
        raise Stopped("interrupted", "")

    news = []
    with holding_gpu(gpus[0], news.append, give_up):
        with holding_gpu(gpus[1], news.append, give_up):
            assert news == []
        with pytest.raises(Stopped), holding_gpu(gpus[0], news.append, give_up):
            pass
    with holding_gpu(gpus[0], news.append, give_up):
        assert [progress.phase for progress in news] == ["waiting for another run on GPU 0"]


def test_folder_for_locks_that_is_missing_is_named_before_a_run_begins(gpus, tmp_path, monkeypatch):
    monkeypatch.setattr("bench_backends.core.running.slots._local_gpus", lambda _: gpus)
    monkeypatch.setenv("BENCH_BACKENDS_LOCKS", str(tmp_path / "gone"))
    message = "gone: No such file or directory; set BENCH_BACKENDS_LOCKS"
    with pytest.raises(BenchError, match=message):
        compare(["eager"], "flux-tiny", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
