"""A real Ray cluster of two nodes on loopback."""

import socket
import subprocess

import psutil
import pytest
from ray.cluster_utils import Cluster

from support import COMMAND, PLANTED, Finished, bench, is_running, planted_environment, wait_until

pytestmark = pytest.mark.slow

SWEEP = f"""
run = {{ workload = "{PLANTED}/troubled.py:build", backends = ["counted"], samples = 2 }}
sweep.height = [1, 2]
"""


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    variables = planted_environment(
        PLANTED_TALLY=str(tmp_path / "tally"), RAY_USAGE_STATS_ENABLED="0"
    )
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps Ray on loopback
    small = {"num_gpus": 0, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
    head = {"num_cpus": 1, "include_dashboard": False, **small}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        yield cluster, cluster.add_node(num_cpus=1, **small)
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
            assert all("/out/" not in psutil.Process(pid).cmdline()[-1] for pid in workers)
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
