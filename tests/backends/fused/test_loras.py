"""LoRAs under the fused backends, against an eager twin that gets the same calls."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partialmethod

import pytest
import torch
import triton
from diffusers.utils import recurse_remove_peft_layers
from safetensors.torch import save_file

import bench_backends as bb
from fused_checks import (
    BACKENDS,
    FAMILIES,
    error,
    flux_latents,
    load_lora,
    lora_for,
    small_denoiser,
)
from support import doc_blocks

SCALE_ARGUMENTS = dict.fromkeys(set(FAMILIES) - {"hunyuan", "z-image"}, "")
SCALE_ARGUMENTS |= dict.fromkeys(("flux", "flux2", "chroma", "sd3"), "joint_")


class Twins:
    def __init__(self, family, backend, device):
        dtype, self.limit = BACKENDS[backend]
        self.model, self.call = small_denoiser(family, dtype, device)
        self.eager = copy.deepcopy(self.model.requires_grad_(False))  # as peft leaves it
        self.last = self.call(self.eager)

    def after(self, change, **arguments):
        """The fused model follows eager, and is nearer to that than to what eager gave before."""
        for each in (self.model, self.eager):
            change(each)
        got, expected = (self.call(each, **arguments) for each in (self.model, self.eager))
        assert error(got, expected) < min(self.limit, error(self.last, expected) / 2)
        self.last = expected
        return got


@pytest.mark.parametrize(
    "backend",
    ["fused", *(pytest.param(f"fused-{x}8", marks=pytest.mark.slow) for x in ("fp", "int"))],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_lora_on_every_layer_comes_and_goes(device, family, backend):
    twins = Twins(family, backend, device)
    twins.limit *= 1.5 if family == "minimax-h3" else 1  # its few tokens of text are amplified
    lora = lora_for(twins.eager, 3, seed=1)
    before = twins.call(bb.optimize(twins.model, backend))
    twins.after(lambda m: load_lora(m, lora, "a"))
    if family in SCALE_ARGUMENTS:
        scale = {f"{SCALE_ARGUMENTS[family]}attention_kwargs": {"scale": -0.7}}
        twins.after(lambda m: None, **scale)
    recurse_remove_peft_layers(twins.model)
    assert torch.equal(twins.call(twins.model), before)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_all_that_a_server_does_with_loras(device, backend):
    twins = Twins("flux", backend, device)
    first = lora_for(twins.eager, 4, seed=1)
    second = lora_for(twins.eager, 35, seed=2, only="to_")
    third = lora_for(twins.eager, 2, seed=3, outside=True, lora_bias=True)
    swapped = lora_for(twins.eager, 4, seed=4)
    plain = twins.call(bb.optimize(copy.deepcopy(twins.model), backend))

    for each in (twins.model, twins.eager):
        load_lora(each, first, "a")
    bb.optimize(twins.model, backend)
    alone = twins.after(lambda m: None)
    twins.after(lambda m: load_lora(m, second, "b"))
    twins.after(lambda m: m.set_adapters(["a", "b"], [0.8, -1.0]))
    assert torch.equal(twins.after(lambda m: m.disable_lora()), plain)
    twins.after(lambda m: m.enable_lora())
    twins.after(lambda m: (m.delete_adapters("b"), load_lora(m, third, "c")))
    twins.after(lambda m: None, joint_attention_kwargs={"scale": -0.5})
    twins.after(lambda m: None)
    again = twins.after(lambda m: (m.delete_adapters("c"), m.set_adapters("a", 1.0)))
    assert torch.equal(again, alone)
    twins.after(lambda m: load_lora(m, swapped, "a", hotswap=True))
    assert torch.equal(twins.after(lambda m: m.unload_lora()), plain)


def test_a_lora_outside_the_blocks_leaves_no_trace_once_it_is_off(device):
    model, call = small_denoiser("flux", torch.bfloat16, device, depth=2)
    lora = lora_for(model, 2, seed=1, only="embedder", outside=True)
    before = call(bb.optimize(model, "fused"))
    load_lora(model, lora, "a")
    for change, is_as_before in [
        (model.disable_lora, True),
        (model.enable_lora, False),
        (lambda: model.delete_adapters("a"), True),
    ]:
        change()
        assert torch.equal(call(model), before) == is_as_before


def test_a_prepared_hot_swap_changes_rank_and_scale_in_place(device):
    twins = Twins("flux", "fused", device)
    first, second = lora_for(twins.eager, 4, seed=1), lora_for(twins.eager, 2, seed=2, lora_alpha=7)
    bb.optimize(twins.model, "fused")
    twins.after(lambda m: (m.enable_lora_hotswap(target_rank=4), load_lora(m, first, "a")))
    twins.after(lambda m: load_lora(m, second, "a", hotswap=True))
    twins.after(lambda m: None, joint_attention_kwargs={"scale": 0.3})


def test_a_write_that_torch_does_not_count_and_fusing_afterwards(device):
    twins = Twins("flux", "fused", device)
    lora = lora_for(twins.eager, 2, seed=1)
    bb.optimize(twins.model, "fused")
    twins.after(lambda m: load_lora(m, lora, "a"))
    twins.after(lambda m: m.transformer_blocks[0].ff.net[2].lora_B.a.weight.data.mul_(-3))
    twins.after(lambda m: m.fuse_lora(lora_scale=0.5))
    twins.after(lambda m: (m.unfuse_lora(), m.set_adapters("a", -1.0)))


def test_a_lora_in_float32_on_a_model_in_bfloat16(device):
    twins = Twins("flux", "fused-int8", device)
    lora = lora_for(twins.eager, 2, seed=1)
    bb.optimize(twins.model, "fused-int8")

    def load_in_float32(model):
        load_lora(model, lora, "a")
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.data = weight.float()

    twins.after(load_in_float32)
    twins.model.transformer_blocks[0].attn.to_k.lora_A.bfloat16()
    with pytest.raises(bb.Unsupported, match="must have one dtype"):
        twins.call(twins.model)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fused", "fused-fp8"])
def test_through_a_pipelines_own_calls(build, device, backend):
    dtype, limit = BACKENDS[backend]
    pipelines = [build("flux-tiny", dtype, device, depth=1).pipeline for _ in range(2)]
    weights, _ = lora_for(pipelines[0].transformer, 4, seed=1)
    before = flux_latents(bb.optimize(pipelines[0], backend, targets=["transformer"]))
    for pipeline in pipelines:
        pipeline.load_lora_weights(dict(weights), adapter_name="style")
        pipeline.set_adapters("style", 3.0)
    got, expected = (flux_latents(p, joint_attention_kwargs={"scale": 0.9}) for p in pipelines)
    assert error(got, expected) < min(limit, error(before, expected) / 2)
    pipelines[0].unload_lora_weights()
    assert torch.equal(flux_latents(pipelines[0]), before)


@pytest.mark.slow
def test_on_the_second_of_two_transformers(build, device):
    pipelines = [build("wan-tiny", device=device, depth=1).pipeline for _ in range(2)]
    for pipeline in pipelines:
        pipeline.transformer_2 = copy.deepcopy(pipeline.transformer)
        pipeline.register_to_config(boundary_ratio=0.9)
    weights, _ = lora_for(pipelines[0].transformer, 4, seed=1)
    call = {"num_frames": 1, "guidance_scale": 1.0}
    bb.optimize(pipelines[0], "fused", targets=["transformer", "transformer_2"])
    before = flux_latents(pipelines[0], **call)
    for pipeline in pipelines:
        pipeline.load_lora_weights(dict(weights), load_into_transformer_2=True)
    got, expected = (flux_latents(pipeline, **call) for pipeline in pipelines)
    assert error(got, expected) < 2e-5 < error(before, expected) / 100


@pytest.mark.slow
def test_the_manuals_server(build, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call = {"height": 16, "width": 16, "num_inference_steps": 1, "max_sequence_length": 4}
    results = []
    for backend in ("eager", "fused"):
        pipe = build("flux-tiny", device=device, depth=1).pipeline
        small = partialmethod(type(pipe).__call__, **call, output_type="pt")
        pipe.__class__ = type("FluxPipeline", (type(pipe),), {"__call__": small})
        for seed, name in enumerate(["sketch", "night"]):
            save_file(lora_for(pipe.transformer, 2, seed)[0], f"{name}.safetensors")
        names = {"pipe": bb.optimize(pipe, backend, targets=["transformer"])}
        torch.manual_seed(0)
        for block in doc_blocks("docs/serving.md", "python"):
            exec(block, names)
        with ThreadPoolExecutor() as pool:
            drawn = pool.map(names["draw"], ["a cat"] * 2, [1, 2])
            results.append(torch.stack([names["both"], names["swapped"], *drawn]))
    assert 0 < error(results[1], results[0]) < 1e-3


def test_a_scale_that_eager_would_not_get_by_name_is_refused(device):
    model, _ = small_denoiser("flux", device=device)
    with pytest.raises(bb.Unsupported, match="given by position"):
        bb.optimize(model, "fused")(*[torch.ones(1, device=device)] * 7, {"scale": 0.5})


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
def test_at_full_width_nothing_compiles_after_the_first(build, backend, monkeypatch):
    pipelines = [build("flux-dev", torch.bfloat16, "cuda", depth=1).pipeline for _ in range(2)]
    loras = [
        lora_for(pipelines[0].transformer, rank, seed=rank, only=only)[0]
        for rank, only in [(4, "to_v"), (32, ""), (72, "ff")]
    ]
    size, compiled = {"height": 1024, "width": 1024}, []
    bb.optimize(pipelines[0], backend, targets=["transformer"])
    for weights in loras:
        for pipeline in pipelines:
            pipeline.unload_lora_weights()
            pipeline.load_lora_weights(dict(weights))
        got, expected = (flux_latents(pipeline, **size) for pipeline in pipelines)
        assert error(got, expected) < (0.02 if backend == "fused" else BACKENDS[backend][1])
        runtime = triton.knobs.runtime
        monkeypatch.setattr(runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"]))
    pipelines[0].unload_lora_weights()
    flux_latents(pipelines[0], **size)
    assert compiled == []
