"""`workload.offload`, and the default workload for a card."""

import pytest
import torch
from diffusers.hooks.group_offloading import LazyPrefetchGroupOffloadingHook

import bench_backends as bb
from bench_backends.core.planning.planner import default_workload
from bench_backends.core.protocol import Gpu
from bench_backends.core.registry import Registry
from bench_backends.toolkit.models import offloading_device
from support import bench

TINY = {"depth": 1, "height": 32, "width": 32, "steps": 2}


@pytest.mark.parametrize("kind", ["model", "group"])
@pytest.mark.parametrize(
    "name",
    ["flux-tiny", *(pytest.param(f"{x}-tiny", marks=pytest.mark.slow) for x in ("wan", "sdxl"))],
)
def test_it_is_the_same_model(build, device, name, kind):
    plain, offloaded = (build(name, device=device, **TINY, offload=each) for each in (None, kind))
    denoiser = offloaded.parts[0].module(offloaded.pipeline)
    assert offloading_device(denoiser).type == device
    assert offloaded.describe()["fingerprint"] == plain.describe()["fingerprint"]
    assert f"{kind} offloading" in offloaded.describe()["summary"]
    assert offloaded.image(offloaded.generate()) == plain.image(plain.generate())


def streamed_workload(build, device):
    """A CPU has no streams, so the hook that comes with them is added by hand."""
    workload = build("flux-tiny", device=device, **TINY, offload="group")
    registry = workload.pipeline.transformer._diffusers_hook
    if device == "cpu":
        registry.register_hook(LazyPrefetchGroupOffloadingHook(), "lazy_prefetch_group_offloading")
    return workload


def test_hooks_that_remove_themselves_hide_no_call_from_the_record(build, device, baseline_of):
    workload = streamed_workload(build, device)
    assert len(baseline_of(workload).main.record.calls["transformer"]) == TINY["steps"]


def test_hooks_that_remove_themselves_leave_compiled_blocks_in_place(build, device):
    workload = streamed_workload(build, device)
    model = bb.optimize(workload.pipeline, "inductor-regional").transformer
    layers = model, model.transformer_blocks[0]
    compiled = [each.forward for each in layers]
    with torch.compiler.set_stance("force_eager"):
        workload.generate()
    assert "lazy_prefetch_group_offloading" not in model._diffusers_hook.hooks
    assert [each.forward for each in layers] == compiled


def test_only_an_offloaded_workload_changes_a_rows_options_and_id():
    def planned(**workload):
        settings = {"device": "cpu", "dry_run": True, "workload_options": workload}
        return bb.compare(["fused"], "flux-tiny", **settings)["fused"]

    plain, offloaded = planned(), planned(offload="group")
    assert "offload" not in plain.options | plain.params
    assert (offloaded.options["offload"], offloaded.params["offload"]) == ("auto", "group")
    with pytest.raises(bb.ConfigError, match="offload 'sequential'"):
        planned(offload="sequential")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["model", "group"])
def test_a_run_and_the_start_of_its_export(build, device, tmp_path, kind):
    settings = [f"workload.{k}={v}" for k, v in (TINY | {"offload": kind}).items()]
    settings += ["backends.fused.options.targets=['transformer']", "workload.text_tokens=4"]
    arguments = ["--workload", "flux-tiny", "--device", device, "--backends", "fused"]
    arguments += ["--samples", "2", "--dtype", "float32", *(f"--set={each}" for each in settings)]
    done = bench(tmp_path, *arguments)
    assert [row["status"] for row in done.rows.values()] == ["ok", "ok"]
    # How many depends on the machine's free memory.
    assert "streamed_blocks" in done.rows["fused"]["targets"]["transformer"]["notes"]

    bb.export(done.out, "fused", tmp_path / "export")
    workload = build("flux-tiny", device=device, **TINY | {"height": 16}, text_tokens=4)
    call = workload.arguments(other=False) | {"output_type": "latent"}
    expected = workload.pipeline(**call, generator=torch.manual_seed(0))[0]
    bb.optimize(workload.pipeline, saved=tmp_path / "export")
    got = workload.pipeline(**call, generator=torch.manual_seed(0))[0]
    assert 0 < (got - expected).norm() / expected.norm() < 1e-4


@pytest.mark.slow
def test_a_cache_that_would_have_to_run_a_model_on_the_host(device, tmp_path):
    settings = [f"--set=workload.{k}={v}" for k, v in (TINY | {"offload": "group"}).items()]
    arguments = ["--workload", "flux-tiny", "--device", device, "--samples", "2", *settings]
    row = bench(tmp_path, *arguments, "--backends", "cache:first-block+fused").rows
    assert row["cache:first-block+fused"]["status"] == "unavailable"
    assert "replaces group offloading" in row["cache:first-block+fused"]["reason"]


@pytest.mark.parametrize(
    ("free_gib", "name"),
    [(79, "flux-dev"), (31, "z-image"), (23, "flux2-klein"), (15.3, "sdxl"), (7, "flux-tiny")],
)
def test_a_card_gets_the_largest_model_that_fits(free_gib, name):
    gpu = Gpu("a card", int(free_gib * 2**30), 0, "0")
    assert default_workload(Registry().workloads.values(), gpu)[0].name == name
