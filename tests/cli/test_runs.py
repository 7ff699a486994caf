"""Whole runs that should succeed."""

import sys

import pytest
import torch
from PIL import Image

from bench_backends.core.registry import Registry
from support import COMMAND, ROOT, bench

pytestmark = pytest.mark.slow

TOY = ["--workload", "toy", "--device", "cpu", "--samples", "6"]
BUILT_IN = [
    name for name, origin in Registry().backends.origins.items() if origin == "bench-backends"
]
GPU_ONLY = {"inductor-exhaustive", "fused", "fused-fp8", "fused-int8"}
STAGES = {name for name, spec in Registry().backends.items() if spec.kind != "compiler"}


@pytest.mark.parametrize(
    "backend", sorted(set(BUILT_IN) - GPU_ONLY - STAGES - {"eager", "nexfort"})
)
def test_built_in_backend_on_flux_at_batch_two(tmp_path, backend):
    arguments = ["--workload", "flux-tiny", "--batch", "2", "--device", "cpu", "--samples", "3"]
    run = bench(tmp_path, *arguments, "--backends", backend)
    row = run.ok(backend)
    assert (run.status, list(run.rows)) == (0, ["eager", backend])
    assert "seeded random weights" in run.stdout
    assert set(row["targets"]) == {"transformer", "vae.decode"}
    for target in row["targets"].values():
        assert target["compiled"]
        assert target["eager_share"] < 0.2
        assert 0 < target["error"] < 1e-4
    transformer = row["targets"]["transformer"]
    assert transformer["inputs"]["hidden_states"] == "float32[2, 16, 64]"
    assert transformer["notes"]["regions"] == ("6 blocks" if "regional" in backend else "whole")
    assert row["diagnosis"]["recompiles"] == []
    assert row["image_identical"] or row["psnr_db"] > 50
    assert Image.open(run.out / row["image"]).size == (128, 64)
    assert row["model"]["fingerprint"] == run.ok("eager")["model"]["fingerprint"]


@pytest.mark.parametrize("backend", ["inductor-regional", "aoti-regional"])
def test_regional_backend_finds_hunyuans_two_kinds_of_block(tmp_path, backend):
    arguments = ["--workload", "hunyuan-dit-tiny", "--device", "cpu", "--samples", "3"]
    run = bench(tmp_path, *arguments, "--backends", backend, "--set", 'run.targets=["transformer"]')
    notes = run.ok(backend)["targets"]["transformer"]["notes"]
    assert (notes["regions"], run.ok(backend)["diagnosis"]["recompiles"]) == ("6 blocks", [])
    assert notes.get("packages_compiled") == (2 if backend == "aoti-regional" else None)


def test_pretrained_pipeline_from_the_hub(tmp_path):
    arguments = "--workload google/ddpm-cifar10-32 --device cpu --steps 3 --backends inductor"
    run = bench(tmp_path, *arguments.split(), "--samples", "3")
    unet = run.ok("inductor")["targets"]["unet"]
    assert (unet["compiled"], unet["calls_per_generation"]) == (True, 3)
    assert unet["inputs"]["sample"] == "float32[1, 3, 32, 32]"
    assert "pretrained weights" in run.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would get flux-dev")
def test_the_repositorys_configuration_picks_a_workload_and_says_why(tmp_path):
    config = (ROOT / "bench.toml").read_text()
    run = bench(tmp_path, "--backends", "eager", "--samples", "3", config=config)
    assert run.ok("eager")["workload"] == "flux-tiny"
    assert "flux-tiny runs: flux-dev needs 40 GiB of GPU memory" in run.stderr


def test_repeats_alternate_fresh_workers(tmp_path):
    config = 'backends.once = { use = "honest", repeats = 1 }'
    arguments = ["--backends", "honest,once", "--repeats", "2", "--verbose"]
    run = bench(tmp_path, *TOY, *arguments, config=config)
    jobs = sorted(job.name for job in (run.out / "jobs").iterdir())
    assert jobs == ["01-eager", "02-honest", "03-once", "04-eager", "05-honest"]
    assert "repeats finished" not in run.stdout
    assert [line.split()[1] for line in run.stdout.splitlines() if " ok " in line] == [*"221"]
    step = run.ok("honest")["step"]
    assert (len(step["samples_ms"]), len(step["repeat_medians_ms"])) == (12, 2)
    assert step["ci95_ms"][0] <= min(step["repeat_medians_ms"])
    assert step["ci95_ms"][1] >= max(step["repeat_medians_ms"])


def test_each_worker_compiles_cold_and_a_warm_start_does_not(tmp_path, vectorised):
    shared = tmp_path / "shared-cache"
    arguments = [*TOY, "--backends", "aoti-regional", "--warm-start"]
    run = bench(tmp_path, *arguments, command=COMMAND, TORCHINDUCTOR_CACHE_DIR=str(shared))
    row = run.ok("aoti-regional")
    assert not shared.exists()
    assert row["targets"]["model"]["notes"]["packages_compiled"] == 1
    warm = (run.out / "jobs/03-aoti-regional-warm-start/outcome.json").read_text()
    assert '"packages_compiled": 0' in warm
    assert row["warm_start_s"] > 0


def test_tolerance_of_lossy_backends_can_be_capped(tmp_path):
    run = bench(tmp_path, *TOY, "--backends", "lossy", "--set", "run.max_tolerance=0.01")
    assert run.rows["lossy"]["status"] == "inaccurate"
    assert run.results["verdict"]["lossy"] is None


def test_variant_runs_under_its_own_interpreter(tmp_path):
    wrapper = tmp_path / "my python"
    wrapper.write_text(f'#!/bin/sh\necho "wrapped $COLOUR"\nexec "{sys.executable}" "$@"\n')
    wrapper.chmod(0o755)
    config = '[backends.mine]\nuse = "honest"\npython = "./my python"\nenv = { COLOUR = "red" }'
    run = bench(tmp_path, *TOY, "--backends", "mine", config=config)
    assert "wrapped red" in (run.out / run.ok("mine")["log"]).read_text()


def test_plain_module_has_no_generation(tmp_path):
    run = bench(tmp_path, "--workload", "linear", "--device", "cpu", "--backends", "eager")
    row = run.ok("eager")
    assert (row["pipeline"], row["image"], row["flops"]) == (None, None, 2 * 32**3)
    assert len(row["step"]["samples_ms"]) >= 20


def test_workload_that_outputs_zero_is_blamed(tmp_path):
    run = bench(tmp_path, "--workload", "zero", "--device", "cpu", "--backends", "eager")
    assert "accuracy cannot be checked" in run.rows["eager"]["reason"]


def test_env_that_reaches_eager_is_recorded_and_is_no_drift(tmp_path):
    config = """
        run = { workload = "toy", device = "cpu", samples = 2, backends = ["honest"] }
        backends.honest.env = { MKL_NUM_THREADS = 1, TORCHINDUCTOR_FREEZING = "1" }
    """
    run = bench(tmp_path, config=config)
    own = run.ok("honest")["environment"]["own_variables"]
    assert list(own) == ["MKL_NUM_THREADS", "TORCHINDUCTOR_FREEZING"]
    assert all(value.startswith("digest ") for value in own.values())
    assert "own_variables" not in run.ok("eager")["environment"]
    assert run.ok("honest").get("drift") is None
