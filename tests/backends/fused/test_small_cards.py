"""Models that stay on the host, in part or between requests."""

import copy
import gc
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from accelerate.hooks import CpuOffload
from diffusers import FirstBlockCacheConfig
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import bench_backends as bb
from bench_backends.backends.fused import placement
from bench_backends.toolkit.fused.dense import stored_weight
from bench_backends.toolkit.hooks import hooks_of
from fused_checks import (
    BACKENDS,
    FAMILIES,
    error,
    flux_latents,
    load_lora,
    lora_for,
    small_denoiser,
)

EIGHT_BITS = [pytest.param(name, marks=pytest.mark.slow) for name in ("fused-fp8", "fused-int8")]


def twins(family, backend, device, depth=1):
    model, call = small_denoiser(family, BACKENDS[backend][0], device, depth)
    return model, copy.deepcopy(model), call


def queries_of(model):
    return [stored_weight(each) for path, each in model.named_modules() if path.endswith("to_q")]


@pytest.mark.parametrize("backend", ["fused", *EIGHT_BITS])
@pytest.mark.parametrize("family", FAMILIES)
def test_streamed_blocks_give_what_resident_ones_give(device, family, backend):
    model, twin, call = twins(family, backend, device)
    for each in (model, twin) if family in ("krea2", "hunyuan-video", "flux3") else ():
        [*each.children()][1].register_forward_hook(lambda *_: None)  # so neither takes a shortcut
    got = call(bb.optimize(model, backend, offload=True))
    assert 0 < error(got, call(twin)) < BACKENDS[backend][1]
    assert torch.equal(got, call(bb.optimize(twin, backend, cuda_graphs=False)))
    assert {each.device.type for each in queries_of(model)} == {"cpu"}
    assert all(each.is_pinned() for each in queries_of(model)) or device == "cpu"


@pytest.mark.parametrize("backend", ["fused", *EIGHT_BITS])
def test_streamed_weights_are_still_the_models_own(device, backend):
    model, twin, call = twins("flux", backend, device, depth=2)
    lora, limit = lora_for(twin, 2, seed=1), BACKENDS[backend][1]
    before = call(bb.optimize(model, backend, offload=True))
    negated = {k: -v if k.endswith("to_v.weight") else v for k, v in twin.state_dict().items()}
    for change in (lambda m: m.load_state_dict(negated), lambda m: load_lora(m, lora, "a")):
        change(model), change(twin)
        got = call(model)
        assert error(got, call(twin)) < min(limit, error(before, got) / 2)
        before = got


def test_a_move_leaves_streamed_weights_where_they_are_and_a_cast_reaches_them(device):
    model, twin, call = twins("flux", "fused", device)
    # As from a mapped file, whose tensors all share one storage.
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(model.cpu().parameters()), model.parameters()
    )
    expected = call(bb.optimize(model, "fused", offload=True))
    addresses = [each.data_ptr() for each in (model.proj_out.weight, *queries_of(model))]
    model._apply(torch.clone).to(device)
    now = [each.data_ptr() for each in (model.proj_out.weight, *queries_of(model))]
    assert (now[0] != addresses[0], now[1:]) == (True, addresses[1:])
    assert torch.equal(call(model), expected)
    addresses = [each.data_ptr() for each in queries_of(model.bfloat16().float())]
    assert [each.data_ptr() for each in queries_of(model._apply(torch.clone))] == addresses
    assert error(call(model), call(twin.bfloat16().float())) < 2e-5


@pytest.mark.parametrize("backend", ["fused", "fused-fp8"])
def test_loras_and_state_dicts_in_and_out_of_inference_mode(device, backend, tmp_path):
    model, twin, call = twins("flux", backend, device)
    lora, limit = lora_for(twin, 2, seed=1), BACKENDS[backend][1]
    bb.optimize(model, backend, offload=True)
    load_lora(twin, lora, "a")
    with torch.inference_mode():
        torch.save(model.state_dict(), tmp_path / "state.pt")
        load_lora(model, lora, "a")
        got = call(model)
    assert error(got, call(twin)) < limit
    assert torch.equal(call(model), got)


def test_a_lora_is_fused_into_streamed_weights_and_unfused(device):
    model, twin, call = twins("flux", "fused", device)
    lora = lora_for(twin, 2, seed=1)
    bb.optimize(model, "fused", offload=True)
    for change in (
        lambda m: load_lora(m, lora, "a"),
        lambda m: m.fuse_lora(lora_scale=0.5),
        lambda m: m.to(device).unfuse_lora(),
    ):
        change(model), change(twin)
        assert error(call(model), call(twin)) < 2e-5


def test_weights_on_disk_are_not_taken_over(device, tmp_path):
    model, _, call = twins("flux", "fused", device)
    how = {"num_blocks_per_group": 1, "offload_to_disk_path": str(tmp_path)}
    model.enable_group_offload(torch.device(device), **how)
    expected = call(model)
    with pytest.raises(bb.Unsupported, match="offloaded to disk"):
        bb.optimize(model, "fused", offload=True)
    assert torch.equal(call(model), expected)


def test_the_hooks_that_were_replaced_are_freed_with_their_copies(device):
    model, _, _ = twins("flux", "fused-int8", device)
    model.enable_group_offload(torch.device(device), num_blocks_per_group=1)
    group = weakref.ref(hooks_of(model.transformer_blocks[0])["group_offloading"].group)
    bb.optimize(model, "fused-int8", offload=True)
    gc.collect()
    assert group() is None


@pytest.mark.parametrize("backend", [*BACKENDS, "int8-linear"])
def test_a_move_frees_the_memory_that_the_weights_had(device, backend):
    model, call = small_denoiser("flux", torch.bfloat16, device)
    expected = call(bb.optimize(model, backend))
    held = [weakref.ref(each.untyped_storage()) for each in queries_of(model)]
    gc.disable()
    try:
        model._apply(torch.clone)
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()
    assert torch.equal(call(model), expected)


def test_a_budget_keeps_some_blocks_and_a_cache_may_skip_the_others(device):
    model, twin, call = twins("flux", "fused", device, depth=3)
    size = sum(weight.nbytes for weight in model.transformer_blocks.parameters())
    bb.optimize(model, "fused", offload=0.6 * size / 2**30)
    storages = [each.untyped_storage().data_ptr() for each in queries_of(model)]
    assert 2 < len(set(storages)) < len(storages)  # those on the host share theirs
    for each in (model, twin):
        each.enable_cache(FirstBlockCacheConfig(threshold=1.0))
    for context in ("a", "a", "b"):
        with model.cache_context(context), twin.cache_context(context):
            assert error(call(model), call(twin)) < 2e-5


@pytest.mark.parametrize("how", [{"num_blocks_per_group": 1}, {"offload_type": "leaf_level"}])
def test_it_takes_over_from_group_offloading_and_restore_gives_that_back(device, how):
    model, _, call = twins("flux", "fused", device)
    model.enable_group_offload(torch.device(device), use_stream=device == "cuda", **how)
    expected = call(model)
    with pytest.raises(bb.Unsupported, match="the option offload replaces them"):
        bb.optimize(model, "fused")
    assert 0 < error(call(bb.optimize(model, "fused", offload="auto")), expected) < 2e-5
    assert not any(map(hooks_of, model.modules()))
    assert torch.equal(call(bb.restore(model)), expected)
    assert any(map(hooks_of, model.transformer_blocks.modules()))


@pytest.mark.parametrize(
    ("free", "encoder", "count", "resident"),
    [
        (16, None, 1, 10),
        (15.9, None, 1, 8),
        (6, None, 1, 0),
        (16, "visits", 1, 4),
        (18, "comes", 1, 2),
        (27, None, 2, 10),
        (21, None, 2, 5),
    ],
)
def test_auto_leaves_room_for_the_rest(monkeypatch, target_of, free, encoder, count, resident):
    """In GiB. A denoiser has ten blocks of one and one more outside them, and the encoder has 8."""
    layers = nn.ModuleList(nn.Linear(2**14, 2**14, bias=False, device="meta") for _ in range(11))
    pipeline = SimpleNamespace(encoder=nn.Module())
    if encoder:
        pipeline.encoder.weight = nn.Parameter(torch.ones(1).expand(2**31))
    if encoder == "visits":
        pipeline.encoder._hf_hook = CpuOffload("cpu")
    targets = [replace(target_of(layers), name=str(number)) for number in range(count)]
    room, blocks = placement.Room.of(pipeline, targets)["0"], {x: [x] for x in layers[:10]}
    monkeypatch.setattr(placement, "free_bytes", lambda _: free * 2**30)
    assert (
        round(room.resident_bytes("auto", layers, blocks, torch.device("cpu")) / 2**30) == resident
    )
    assert room.resident_bytes(6, layers, blocks, torch.device("cpu")) == 6 * 2**30 / count


def test_restore_brings_streamed_weights_back(device):
    model, _, call = twins("flux", "fused", device)
    expected = call(model)
    call(bb.optimize(model, "fused", offload=True))
    assert torch.equal(call(bb.restore(model)), expected)
    assert len({each.untyped_storage().data_ptr() for each in queries_of(model)}) == 2


@pytest.mark.parametrize("offload", [-1, float("nan"), "yes please"])
def test_a_wrong_budget(offload):
    with pytest.raises(bb.ConfigError, match="offload"):
        bb.optimize(nn.Linear(1, 1), "fused", offload=offload)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=20), st.floats(0, 1.5))
def test_resident_blocks_use_the_budget_and_no_more(sizes, share):
    blocks = {nn.Module(): [nn.Linear(128, size, device="meta")] for size in sizes}
    budget = share * sum(sizes) * 512
    streamed = placement.Placement(blocks, budget, torch.device("cpu")).streamed
    kept = 512 * sum(
        size for block, size in zip(blocks, sizes, strict=True) if block not in streamed
    )
    assert min(budget, 512 * sum(sizes)) - 512 * max(sizes) <= kept <= budget + 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("is_enabled_first", [True, False])
@pytest.mark.parametrize(
    ("backend", "options"), [("fused", {}), ("fused-fp8", {"offload": True}), ("int8-linear", {})]
)
def test_with_diffusers_offloading_of_whole_models(
    build, device, backend, options, is_enabled_first
):
    pipeline, twin = (build("flux-tiny", torch.bfloat16, "cpu", depth=1).pipeline for _ in range(2))
    call = {"height": 16, "width": 16, "output_type": "pt"}
    steps = [
        lambda: pipeline.enable_model_cpu_offload(device=device),
        lambda: bb.optimize(pipeline, backend, **options),
    ]
    for step in steps if is_enabled_first else reversed(steps):
        step()
    got = flux_latents(pipeline, **call)
    assert 0 < error(got, flux_latents(twin.to(device), **call)) < 0.1
    assert torch.equal(flux_latents(pipeline, **call), got)
    assert {each.device.type for each in pipeline.transformer.buffers()} <= {"cpu"}


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["fused-fp8", "fused-int8"])
def test_a_model_goes_to_8_bits_on_the_host_and_is_moved_afterwards(build, backend):
    pipeline = build("flux-dev", torch.bfloat16, "cuda", depth=4).pipeline
    model, twin = copy.deepcopy(pipeline.transformer).cpu(), pipeline.transformer
    expected = flux_latents(bb.optimize(pipeline, backend, targets=["transformer"]))
    size, before = sum(each.nbytes for each in model.parameters()), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    pipeline.transformer = bb.optimize(model, backend)
    assert torch.cuda.max_memory_allocated() - before < size / 3
    with pytest.raises(bb.Unsupported, match="is on cpu, and was fused for cuda:0"):
        model(torch.ones(1))
    assert torch.equal(flux_latents(pipeline.to("cuda")), expected)
    model.cpu()
    assert torch.cuda.memory_allocated() - before < size / 20
    assert twin.device.type == "cuda"
