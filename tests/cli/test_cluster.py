"""A real Ray cluster of two nodes on loopback."""

import socket
import subprocess
import sys

import psutil
import pytest
from ray.cluster_utils import Cluster

from support import COMMAND, PLANTED, Finished, bench, is_running, planted_environment, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.installs]

SMALL_NODE = {"num_gpus": 0, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
SWEEP = f"""
run = {{ workload = "{PLANTED}/troubled.py:build", backends = ["counted"], samples = 2 }}
sweep.height = [1, 2]
"""
# With no GPU here, a task that holds no CPUs stands in for a job on one.
COMMAND_WITHOUT_CPUS = """
from dataclasses import replace
from bench_backends.cli import main
from bench_backends.core.running.cluster import _Share

submit = _Share.submit
_Share.submit = lambda share, *task: submit(replace(share, cpus=0), *task)
main()
"""


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    variables = planted_environment(
        PLANTED_TALLY=str(tmp_path / "tally"), RAY_USAGE_STATS_ENABLED="0"
    )
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps Ray on loopback
    head = {"num_cpus": 1, "include_dashboard": False, **SMALL_NODE}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        yield cluster, cluster.add_node(num_cpus=1, **SMALL_NODE)
    finally:
        cluster.shutdown()


def test_sweep_survives_the_loss_of_a_node(tmp_path, cluster):
    (cluster, doomed), tally, hold = cluster, tmp_path / "tally", tmp_path / "tally.hold"
    (tmp_path / "bench.toml").write_text(SWEEP)
    hold.touch()
    arguments = [
        "--executor",
        "ray",
        "--set",
        f"run.ray_address='{cluster.address}'",
        "--out",
        "out",
    ]
    with subprocess.Popen(
        [*COMMAND, *arguments], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as parent:
        try:
            wait_until(lambda: tally.exists() and len(tally.read_text().splitlines()) == 2, 240)
            workers = [int(line.split()[0]) for line in tally.read_text().splitlines()]
            files = [f.path for pid in workers for f in psutil.Process(pid).parent().open_files()]
            assert ["/out/" in file for file in files if file.endswith("worker.log")] == [False] * 2
            cluster.remove_node(doomed, allow_graceful=False)
            wait_until(lambda: sum(map(is_running, workers)) == 1, 60)
        finally:
            hold.unlink()
        errors = parent.communicate(timeout=300)[1]
    run = Finished(parent.returncode, "", errors, tmp_path / "out")
    rows = run.results["results"]
    assert (run.status, [row["status"] for row in rows]) == (0, ["ok"] * 4), errors
    assert "is lost" in errors
    nodes = {row["environment"]["node"] for row in rows if row["backend"] == "counted"}
    assert nodes == {cluster.head_node.node_id}
    assert all((run.out / row["log"]).exists() for row in rows)


def test_no_cluster_is_not_replaced_by_this_machine(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        run = bench(tmp_path, "--executor", "ray", RAY_ADDRESS=f"127.0.0.1:{deaf.getsockname()[1]}")
    assert (run.status, "no Ray cluster" in run.stderr) == (2, True), run.stderr


def test_crashed_task_costs_no_node_and_one_without_cpus_keeps_its_threads(tmp_path, monkeypatch):
    # This interpreter reports its threads, or kills the Ray worker that started it.
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "threads ${OMP_NUM_THREADS-all}"\n$THEN $PPID\n')
    python.chmod(0o755)
    config = f"""
        backends.eager = {{ python = "{python}", env.THEN = "kill -9" }}
        backends.next = {{ use = "eager", python = "{python}", env.THEN = "true" }}
    """
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    head = {"num_cpus": 1, "include_dashboard": False, **SMALL_NODE}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        arguments = ["--executor", "ray", "--workload", "toy", "--backends", "next"]
        command = [sys.executable, "-c", COMMAND_WITHOUT_CPUS]
        run = bench(
            tmp_path, *arguments, config=config, command=command, RAY_ADDRESS=cluster.address
        )
    finally:
        cluster.shutdown()
    crashed, following = run.rows.values()
    assert (crashed["status"], "WorkerCrashedError" in crashed["reason"]) == ("failed", True)
    assert (run.out / following["log"]).read_text() == "threads all\n"
