"""Stages under the fused backends, and what they say of the kernels that they leave out."""

import copy
import warnings

import pytest
import torch
from diffusers import AttentionBackendName
from torch.overrides import TorchFunctionMode

import bench_backends as bb
from bench_backends.backends.attention_kernels import KernelAttention
from bench_backends.backends.options import AttentionOptions
from bench_backends.core.planning.stacks import Stack
from bench_backends.core.registry import Registry
from bench_backends.kernels import hopper
from bench_backends.toolkit.fused import Kernels, family
from bench_backends.toolkit.fused.attention import AttentionChoice
from bench_backends.toolkit.quantised import QuantisedLinear
from fused_checks import error, seeded
from tiny_pipelines import small_flux

MATH = "aten::_scaled_dot_product_attention_math"


def operators_of(work):
    with torch.profiler.profile() as profile:
        work()
    return {event.key: event.count for event in profile.key_averages()}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flux-tiny", "qwen-image-tiny", "wan-tiny"])
def test_attention_comes_from_diffusers_backend(build, device, name):
    prompts = ["a", "two dogs on a lawn"]  # of two lengths, which need a mask in Qwen-Image
    pipeline = build(name, device=device, depth=1).pipeline
    call = {"height": 32, "width": 32, "num_inference_steps": 1, "output_type": "latent"}
    call |= {"max_sequence_length": 72} | ({"num_frames": 1} if "wan" in name else {})

    def draw():
        return pipeline(prompts, **call, generator=torch.manual_seed(0))[0]

    expected = draw()
    bb.optimize(pipeline, "attention:_native_math+fused", cuda_graphs=False)
    assert 0 < error(draw(), expected) < 2e-5
    assert MATH in operators_of(draw)


@pytest.mark.parametrize("precision", ["model", "fp8", "int8"])
@pytest.mark.parametrize("stage", ["fast-attention", "int8-attention", "fp8-attention"])
def test_a_stage_of_ours_chooses_the_kernel_whatever_the_linear_layers_have(stage, precision):
    with KernelAttention(AttentionOptions(name=stage)).settings():
        attention = Kernels(precision, torch.bfloat16, torch.device("cpu")).attention(128)
    assert [kernel.name for kernel in attention.kernels] == [stage]
    assert attention.query_factor != 1


def test_only_attention_that_is_known_to_allow_it_goes_into_a_cuda_graph(monkeypatch):
    def can_be_captured(name=None):
        choice = AttentionChoice.of_this_thread(name and AttentionBackendName(name))
        kernels = Kernels("model", torch.bfloat16, torch.device("cpu"), attention=choice)
        kernels.attention(128)
        return kernels.can_be_captured

    assert all(map(can_be_captured, [None, "_flash_3", "flash", "_native_cudnn"]))
    assert not any(map(can_be_captured, ["sage", "flash_varlen", "flex"]))
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda: None)
    assert not can_be_captured()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("stack", "kernel", "limit"),
    [
        ("fp8-attention+fused", "_fp8_attention", 0.06),
        ("int8-attention+fused", "_attention", 0.03),
        ("fast-attention+fused-fp8", "_attention", 0.1),
        ("fp8-linear+fused", "_attention", 0.1),
    ],
)
def test_precisions_are_chosen_apart_at_full_width(build, stack, kernel, limit):
    size = {"steps": 1, "depth": 1, "text_encoders": False, "call": {"output_type": "latent"}}
    workload = build("flux-dev", torch.bfloat16, "cuda", **size)
    expected = workload.generate()[0]
    bb.optimize(workload.pipeline, stack, targets=["transformer"])
    assert 0 < error(workload.generate()[0], expected) < limit
    assert operators_of(workload.generate)[kernel] == 3


@pytest.mark.parametrize(("stage", "limit"), [("int8-linear", 0.02), ("fp8-linear", 0.08)])
def test_linear_layers_come_from_a_stage(device, stage, limit):
    model, inputs = small_flux(torch.bfloat16, device, num_single_layers=1)
    expected = seeded(model, device)(**inputs)[0]
    in_16_bits = bb.optimize(copy.deepcopy(model), "fused")(**inputs)[0]
    got = bb.optimize(model, f"{stage}+fused", skip=["proj_mlp"])(**inputs)[0]
    assert error(in_16_bits, expected) < error(got, expected) < limit
    block = model.single_transformer_blocks[0]
    assert (type(block.proj_mlp), type(block.proj_out)) == (torch.nn.Linear, QuantisedLinear)


def test_a_stage_that_skips_only_some_of_qkv_is_refused_and_undone(device):
    model, inputs = small_flux(torch.bfloat16, device)
    expected = model(**inputs)[0]
    with pytest.raises(bb.Unsupported, match="skip must name all of them or none"):
        bb.optimize(model, "int8-linear+fused", skip=["to_v"])
    assert torch.equal(model(**inputs)[0], expected)


@pytest.mark.parametrize(
    ("name", "options", "is_lossy"),
    [
        *((name, {}, False) for name in ("_flash_3", "flash_varlen_hub", "_native_cudnn", "flex")),
        *((name, {}, True) for name in ("comfy_kitchen_int8", "comfy_kitchen_sol", "sparge")),
        *((name, {}, True) for name in ("sage", "_flash_3_fp8", "next_years")),
        ("next_years", {"lossy": False}, False),
        ("_native_cudnn", {"lossy": True}, True),
    ],
)
def test_an_attention_backend_is_lossy_unless_known_or_said_to_be_exact(name, options, is_lossy):
    stack = Stack.named(f"attention:{name}", Registry()).with_options(options, "options")
    assert (stack.tolerance is not None) == is_lossy


@pytest.mark.parametrize(("batch", "is_copied"), [(10, False), (12, True)])
def test_no_token_lies_beyond_a_32_bit_offset(batch, is_copied):
    """Z-Image at 2048x2048. Six pictures with guidance are a batch of 12."""
    tokens, width, seen = 16384 + 128, 3840, []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                seen.extend(args)
            return function(*args, **kwargs or {})

    qkv = torch.empty(tokens * batch, 3 * width, device="meta", dtype=torch.bfloat16)
    mask = torch.ones(batch, tokens, device="meta", dtype=torch.bool)
    with Watch():
        Kernels("model", qkv.dtype, qkv.device).attention(128)(*qkv.chunk(3, dim=1), batch, mask)
    assert [each.is_contiguous() for each in seen] == [is_copied] * 3
    assert max(tokens * each.stride(2) for each in seen) < 2**31


@pytest.mark.parametrize("is_meant_for_the_card", [True, False])
def test_a_kernel_that_fails_its_check_is_a_warning(device, monkeypatch, is_meant_for_the_card):
    obstacle = (hopper.FailedCheck if is_meant_for_the_card else str)("is 0.5 off")
    monkeypatch.setattr(family, "matmul_obstacle", lambda *_: obstacle)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        bb.optimize(small_flux(device=device)[0], "fused")
    said = [str(each.message) for each in caught if "kernel" in str(each.message)]
    warning = "our matmul kernel is 0.5 off, so a slower one runs instead"
    assert said == ([warning] if is_meant_for_the_card else [])
