import pytest

from bench_backends import BenchError
from bench_backends.core.results import Run
from bench_backends.core.store import claim_folder, load_run, save_run
from support import row


def test_round_trip(tmp_path):
    run = Run(results=[row("eager", 100), row("灯塔", 80, warnings=["careful"])])
    save_run(run, tmp_path)
    assert load_run(tmp_path) == run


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
        ('{"schema": 2, "results": []}', "upgrade"),
        ("[]", "no schema"),
    ],
)
def test_unreadable_result(tmp_path, content, message):
    (tmp_path / "results.json").write_text(content)
    with pytest.raises(BenchError, match=message):
        load_run(tmp_path)


def test_runs_that_start_together_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({claim_folder(None) for _ in range(3)}) == 3
    claim_folder(tmp_path / "named")
    with pytest.raises(BenchError, match="already holds a run"):
        claim_folder(tmp_path / "named")
