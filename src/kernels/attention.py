"""Attention kernels as torch operators, which work in eager, under Inductor and in CUDA graphs."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import hopper
from .key_mask import KeptKeys, gathered, kept_keys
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
    masked_operator: Any
    """Also takes a mask of `[batch, keys]` or `[1, keys]`, which is true for those that count."""
    tolerance: float
    fewest_keys: int
    """With fewer, a tile's set-up and any casts cost more than the kernel gains on torch's."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None = None
    ) -> Tensor:
        operator, more = (self.operator, ()) if mask is None else (self.masked_operator, (mask,))
        output: Tensor = operator(query, key, value, scale, *more)
        return output


_FEWEST_FLOPS = 10**11
"""Below this, the launch from Python takes longer than the kernel."""

_Launch = Callable[[Tensor, Tensor, Tensor, Tensor, float, KeptKeys | None], None]


def _operators(function: _Launch) -> tuple[Any, Any]:
    """Without a mask and with one. Exports call the first by its very schema."""
    name = function.__name__.removeprefix("_")

    def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Any) -> Tensor:
        if not is_supported(query, key, value, scale, mask):
            raise ValueError(f"{name} cannot take {query.dtype}{list(query.shape)} like this")
        out = _output_for(query)
        with torch.cuda.device(query.device):
            kept = None if mask is None else kept_keys(mask.expand(len(key), -1))
            function(query, key, value, out, scale, kept)
        return out

    def plain(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return attend(query, key, value, scale, None)

    def masked(query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor) -> Tensor:
        return attend(query, key, value, scale, mask)

    def registered(own_name: str, call: Callable[..., Tensor]) -> Any:
        operator = torch.library.custom_op(f"bench_backends::{own_name}", call, mutates_args=())
        operator.register_fake(_output_for)
        return getattr(torch.ops.bench_backends, own_name).default

    return registered(name, plain), registered(f"masked_{name}", masked)


def _output_for(query: Tensor, *_: object) -> Tensor:
    """In the query's order of dimensions, as torch's is, so that merging heads copies nothing."""
    out = torch.empty_like(query)
    return out if out.stride(3) == 1 else query.new_empty(query.shape)


def _fast_attention(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, scale: float, kept: KeptKeys | None
) -> None:
    from .hopper.attention import attend

    attend(query, gathered(key, kept), gathered(value, kept), out, scale, kept and kept.counts)


def _int8_attention(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, scale: float, kept: KeptKeys | None
) -> None:
    from .hopper.attention import attend_int8

    queries, keys = quantise_queries(query, torch.int8, scale), quantise_keys(key, torch.int8, kept)
    attend_int8(queries, keys, gathered(value, kept), out, kept and kept.counts)


def _fp8_attention(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, scale: float, kept: KeptKeys | None
) -> None:
    from .hopper.fp8_attention import attend

    queries, keys = quantise_queries(query, FP8, scale), quantise_keys(key, FP8, kept)
    attend(queries, keys, quantise_values(value, kept), out, kept and kept.counts)


FAST_ATTENTION = AttentionKernel("fast-attention", *_operators(_fast_attention), 0.01, 2048)
INT8_ATTENTION = AttentionKernel("int8-attention", *_operators(_int8_attention), 0.03, 4096)
FP8_ATTENTION = AttentionKernel("fp8-attention", *_operators(_fp8_attention), 0.08, 2048)


def is_supported(
    query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None = None
) -> bool:
    tensors = (query, key, value)
    if not all(x.dim() == 4 and x.dtype == torch.bfloat16 and x.is_cuda for x in tensors):
        return False
    is_matched = key.shape == value.shape and query.shape[:2] == key.shape[:2]
    is_matched = is_matched and query.shape[3] == key.shape[3] and query.shape[3] in HEAD_DIMS
    if mask is not None:
        is_over_keys = mask.shape in ((1, key.shape[2]), (key.shape[0], key.shape[2]))
        is_matched = is_matched and is_over_keys and mask.dtype == torch.bool and mask.is_cuda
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
