"""Timeouts, Ctrl-C and a killed parent leave the finished rows, and no process."""

import json
import signal
import subprocess

import pytest

from support import COMMAND, bench, is_running, planted_environment, wait_until

HANGING = ["--workload", "toy", "--device", "cpu", "--samples", "3", "--backends", "hangs,honest"]


def assert_all_end(pid_file):
    pids = [int(pid) for pid in pid_file.read_text().split()]
    assert len(pids) == 3
    wait_until(lambda: not any(map(is_running, pids)), seconds=10)


@pytest.mark.slow
def test_hang_costs_only_its_own_row(tmp_path):
    run = bench(
        tmp_path, *HANGING, "--timeout", "25", command=COMMAND, PLANTED_PIDS=str(tmp_path / "pids")
    )
    assert [row["status"] for row in run.rows.values()] == ["ok", "timeout", "ok"]
    assert "compile after 25 s" in run.rows["hangs"]["reason"]
    assert run.status == 1
    assert_all_end(tmp_path / "pids")


@pytest.mark.parametrize(
    ("stop", "exit_status"),
    [
        (signal.SIGINT, 130),
        pytest.param(signal.SIGTERM, 130, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, -9, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_stopping_the_command_keeps_finished_rows(tmp_path, stop, exit_status):
    pids = tmp_path / "pids"
    with subprocess.Popen(
        [*COMMAND, *HANGING, "--out", "out"],
        cwd=tmp_path,
        env=planted_environment(PLANTED_PIDS=str(pids), TMPDIR=str(tmp_path)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A shell starts background jobs with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        wait_until(pids.exists)
        command.send_signal(stop)
        output, _ = command.communicate()
    assert command.returncode == exit_status
    assert "Traceback" not in output
    rows = json.loads((tmp_path / "out/results.json").read_text())["results"]
    assert [row["status"] for row in rows] == ["ok", "interrupted", "interrupted"]
    assert rows[0]["step"]["median_ms"] > 0
    assert_all_end(pids)
    # Being stopped is no failure of the backend's, and resuming must not take it for one.
    assert not (tmp_path / "out/jobs/02-hangs/outcome.json").exists()
    wait_until(lambda: not list(tmp_path.glob("bench-*")), seconds=10)
