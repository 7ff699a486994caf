"""Each file under examples/ runs, at tiny size. nexfort's is with its environment's tests."""

import pytest
import torch

from bench_backends import compare
from support import ROOT, bench, example

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*.toml")), ids=lambda file: file.stem)
def test_example_is_valid_at_full_size(lumiere_path, file):
    run = compare(config=file, device="cpu", dry_run=True)
    assert len(run.results) > 1
    assert "tiny" not in run.results[0].workload


def test_flux_aoti(tmp_path):
    run = bench(tmp_path, *example("flux-aoti", "flux-tiny"))
    rows = [run.ok(backend) for backend in ("aoti", "aoti-regional")]
    assert [row["diagnosis"]["graphs"] for row in rows] == [1, 2]
    for row in rows:
        assert row["compile_s"] > 0
        assert row["targets"]["transformer"]["calls_per_generation"] == 50
        assert (run.out / row["image"]).exists()


def test_hunyuan_max_autotune(tmp_path):
    arguments = example("hunyuan-max-autotune", "hunyuan-dit-tiny", depth=2)
    row = bench(tmp_path, *arguments, "--dtype", "float32").ok("inductor-max-autotune")
    samples = row["pipeline"]["samples_ms"]
    assert (len(samples), row["pipeline"]["mean_ms"]) == (10, pytest.approx(sum(samples) / 10))
    assert row["params"]["matmul_precision"] == "high"
    assert row["image"]


def test_lumiere(tmp_path, lumiere_path):
    backend = "dynamo:aot_eager"  # Inductor takes minutes over its many small graphs
    arguments = ["--config", ROOT / "examples/lumiere.toml", "--workload", "lumiere-tiny"]
    run = bench(tmp_path, *arguments, "--device", "cpu", "--samples", "3", "--backends", backend)
    row = run.ok(backend)
    unet = row["targets"]["unet"]
    assert unet["compiled"]
    assert unet["first_call_s"] > unet["time"]["median_ms"] / 1000
    assert row["error"] < 1e-4
    kept_out = " ".join(b["reason"] for b in row["diagnosis"]["graph_breaks"] if b["intended"])
    assert "normalize_weight" in kept_out
    assert "auto_repeat_tensors_for_time" in kept_out


@pytest.mark.installs
def test_flux_regression(tmp_path):
    shapes = {"prompt_embeds": (1, 16, 48), "pooled_prompt_embeds": (1, 32)}
    arguments = [
        *example("flux-regression", "flux-tiny"),
        "--repeats",
        "1",
        "--backends",
        "v40,v42",
    ]
    for name, shape in shapes.items():
        torch.save(torch.randn(shape), tmp_path / f"{name}.pt")
        arguments += ["--set", f"workload.embeddings.{name}={name}.pt"]
    run = bench(tmp_path, *arguments, BENCH_BACKENDS_CACHE=str(tmp_path / "cache"))
    for version in (40, 42):
        row = run.ok(f"v{version}")
        assert row["environment"]["diffusers"] == f"0.{version}.0"
        assert set(row["model"]["parameters"]) == {"transformer", "vae"}
        assert (row["diagnosis"]["graphs"], row["diagnosis"]["graph_breaks"]) == (1, [])
        assert (run.out / row["profile"]["trace"]).exists()
        assert row["peak_memory_bytes"] > 0
