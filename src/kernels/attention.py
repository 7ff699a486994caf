"""Attention kernels as torch operators, which work in eager, under Inductor and in CUDA graphs."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import hopper
from .linear_8bit import FP8
from .quantise_heads import quantise_keys, quantise_queries, quantise_values

HEAD_DIMS = (64, 128)
BASE_TWO = math.log(2)
"""The scale for queries that were multiplied by `scale / BASE_TWO`. It saves the kernel a step."""


@dataclass(frozen=True)
class AttentionKernel:
    name: str
    operator: Any
    """Takes a query, a key, a value and a scale, as `scaled_dot_product_attention` would."""
    tolerance: float
    fewest_keys: int
    """With fewer, a tile's set-up and any casts cost more than the kernel gains on torch's."""


_FEWEST_FLOPS = 10**11
"""Below this, the launch from Python takes longer than the kernel."""


def _operator(function: Callable[[Tensor, Tensor, Tensor, Tensor, float], None]) -> Any:
    name = function.__name__.removeprefix("_")

    def attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if not is_supported(query, key, value, scale):
            raise ValueError(f"{name} cannot take {query.dtype}{list(query.shape)} like this")
        out = _output_for(query, key, value, scale)
        with torch.cuda.device(query.device):
            function(query, key, value, out, scale)
        return out

    operator = torch.library.custom_op(f"bench_backends::{name}", attention, mutates_args=())
    operator.register_fake(_output_for)
    return getattr(torch.ops.bench_backends, name).default


def _output_for(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """In the query's order of dimensions, as torch's is, so that merging heads copies nothing."""
    out = torch.empty_like(query)
    return out if out.stride(3) == 1 else query.new_empty(query.shape)


def _fast_attention(query: Tensor, key: Tensor, value: Tensor, out: Tensor, scale: float) -> None:
    from .hopper.attention import attend

    attend(query, key, value, out, scale)


def _int8_attention(query: Tensor, key: Tensor, value: Tensor, out: Tensor, scale: float) -> None:
    from .hopper.attention import attend_int8

    dtype = torch.int8
    attend_int8(quantise_queries(query, dtype, scale), quantise_keys(key, dtype), value, out)


def _fp8_attention(query: Tensor, key: Tensor, value: Tensor, out: Tensor, scale: float) -> None:
    from .hopper.fp8_attention import attend

    attend(
        quantise_queries(query, FP8, scale), quantise_keys(key, FP8), quantise_values(value), out
    )


FAST_ATTENTION = AttentionKernel("fast-attention", _operator(_fast_attention), 0.01, 2048)
INT8_ATTENTION = AttentionKernel("int8-attention", _operator(_int8_attention), 0.03, 4096)
FP8_ATTENTION = AttentionKernel("fp8-attention", _operator(_fp8_attention), 0.08, 2048)


def is_supported(query: Tensor, key: Tensor, value: Tensor, scale: float) -> bool:
    tensors = (query, key, value)
    if not all(x.dim() == 4 and x.dtype == torch.bfloat16 and x.is_cuda for x in tensors):
        return False
    is_matched = key.shape == value.shape and query.shape[:2] == key.shape[:2]
    is_matched = is_matched and query.shape[3] == key.shape[3] and query.shape[3] in HEAD_DIMS
    is_together = query.device == key.device == value.device
    return is_matched and is_together and scale > 0 and query.numel() > 0 and key.numel() > 0


def is_faster(kernel: AttentionKernel, query: Tensor, key: Tensor) -> bool:
    keys = key.shape[2]
    return keys >= kernel.fewest_keys and 4 * query.numel() * keys >= _FEWEST_FLOPS


@functools.cache
def attention_obstacle(
    kernel: AttentionKernel, device: torch.device, head_dim: int, scale: float = 1 / 8
) -> str | None:
    """The kernel must agree with float64 on this card, with this Triton."""

    def check() -> tuple[float, float]:
        generator = torch.Generator(device).manual_seed(0)
        # More tiles than a GPU has programs.
        query, key, value = torch.randn(3, 2, 36, 600, head_dim, device=device, generator=generator)
        query = query[:, :, :300] * head_dim**-0.5 / scale
        query[1] = 128 * key[1, :, :300]  # large enough for a second pass
        inputs = [each.bfloat16() for each in (query, key, value)]
        query, key, value = (each.double() for each in inputs)
        expected = (query @ key.mT * scale).softmax(-1) @ value
        errors = map(hopper.relative_error, kernel.operator(*inputs, scale), expected)
        return math.hypot(*errors), kernel.tolerance

    return (
        hopper.obstacle(device, check) if head_dim in HEAD_DIMS else f"takes no heads of {head_dim}"
    )
