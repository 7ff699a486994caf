"""Whole runs on a GPU."""

import re
import subprocess
import sys

import pytest

from support import PLANTED, ROOT, bench, command, planted_line

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

CUDA = ["--device", "cuda", "--samples", "10"]


@pytest.mark.parametrize("cuda_graphs", ["false", "true"])
@pytest.mark.parametrize("backend", ["inductor", "inductor-regional", "aoti", "aoti-regional"])
def test_backend_on_flux_at_batch_two(tmp_path, backend, cuda_graphs):
    config = f"""
        run = {{ workload = "flux-tiny", targets = ["transformer"] }}
        workload = {{ batch = 2, depth = 1, text_encoders = false }}
        backends.{backend}.options.cuda_graphs = {cuda_graphs}
    """
    row = bench(tmp_path, *CUDA, "--backends", backend, config=config).ok(backend)
    transformer = row["targets"]["transformer"]
    assert transformer["compiled"]
    assert transformer["notes"]["cuda_graphs"] is (cuda_graphs == "true")
    assert len(row["step"]["samples_ms"]) == 10
    assert row["step"]["wall_ms"] > 0
    assert not [w for w in row["warnings"] if "overwrites" in w or "skipped" in w]
    assert row["image_identical"] or row["psnr_db"] > 30


@pytest.mark.parametrize(
    ("backend", "workload"), [("inductor-max-autotune", "toy"), ("inductor-exhaustive", "linear")]
)
def test_autotuning_backend_really_autotunes(tmp_path, backend, workload):
    run = bench(tmp_path, *CUDA, "--workload", workload, "--backends", backend)
    row = run.ok(backend)
    assert row["targets"]["model"]["compiled"]
    assert "triton_mm" in (run.out / row["log"]).read_text()


def test_faults_of_a_gpu(tmp_path):
    run = bench(tmp_path, *CUDA, "--workload", "toy", "--backends", "outofmemory,sidestream")
    assert run.rows["outofmemory"]["status"] == "failed"
    assert "CUDA out of memory" in run.rows["outofmemory"]["reason"]
    row = run.ok("sidestream")
    assert row["step"]["timer"] == "wall"
    assert row["step"]["median_ms"] > 5  # 20 million cycles, at no more than 4 GHz
    assert any("other streams" in warning for warning in row["warnings"])


def test_profile_finds_the_sync_and_its_groups_add_up(tmp_path):
    workload = [
        "--workload",
        f"{PLANTED}/troubled.py:build",
        "--set",
        "workload.arguments.trouble=sync",
    ]
    profile = bench(tmp_path, *CUDA, *workload, "--backends", "eager", "--profile").ok("eager")[
        "profile"
    ]
    assert [(sync["source"], sync["count"]) for sync in profile["syncs"]] == [
        (planted_line("the sync"), 1)
    ]
    assert profile["groups_ms"]["matmul"] > 0
    traced_ms = sum(profile["groups_ms"].values()) + profile["idle_ms"]
    assert traced_ms == pytest.approx(profile["step_ms"], rel=0.01)


@pytest.mark.parametrize("backend", ["aoti-regional", "inductor-regional"])
def test_export_starts_in_a_new_process_and_is_right_with_other_weights(tmp_path, backend):
    config = """
        run = { workload = "flux-tiny", targets = ["transformer"], devices = [0] }
        workload.depth = 1
    """
    row = bench(tmp_path, "--samples", "10", "--backends", backend, config=config).ok(backend)
    assert row["environment"]["gpu"]
    command("export", "out", "--backend", backend, "--to", "saved", cwd=tmp_path).check_returncode()
    script = [sys.executable, ROOT / "benchmarks/load_export.py", tmp_path / "saved"]
    done = subprocess.run(
        [*script, "--workload", "flux-tiny", "--depth", "1"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert "was not saved" not in done.stderr
    error, eager_error = map(float, re.findall(r"0\.\d{4}", done.stdout))
    assert 0 < error < 2 * eager_error
