"""Attention kernels as torch operators, which work in eager, under Inductor and in CUDA graphs."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import hopper
from .key_mask import KeptKeys, gathered, kept_keys, padding_of
from .linear_8bit import FP8
from .quantise_heads import quantise_heads
from .sparse_attention import Plan, attend_sparsely, is_long, plan_for
from .sparsity import KEY_BLOCK, Sparsity

HEAD_DIMS = (64, 128)
BASE_TWO = math.log(2)
"""The scale for queries that were multiplied by `scale / BASE_TWO`. It saves the kernel a step."""
_FEWEST_FLOPS = 10**11
"""Below this, the launch from Python takes longer than the kernel."""


@dataclass(frozen=True)
class AttentionKernel:
    name: str
    operands: torch.dtype
    """Of its queries and keys."""
    operator: Any
    """Takes a query, a key, a value and a scale, as `scaled_dot_product_attention` would."""
    masked_operator: Any
    """Also takes a mask as `kept_keys` does, for each sample or for all, or one over pairs of
    tokens. Of those, torch gets any that does more than leave out padding."""
    tolerance: float
    fewest_keys: int
    """With fewer, a tile's set-up and any casts cost more than the kernel gains on torch's."""
    is_sparse: bool = False
    """It leaves out blocks of a long call, while a `Plan` for that is in force."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None = None
    ) -> Tensor:
        operator, more = (self.operator, ()) if mask is None else (self.masked_operator, (mask,))
        output: Tensor = operator(query, key, value, scale, *more)
        return output

    def made_sparse(self) -> "AttentionKernel":
        plain, masked = _SPARSE_OPERATORS[self.operands]
        name = f"sparse {self.name}"
        return replace(self, name=name, operator=plain, masked_operator=masked, is_sparse=True)


def attend(
    operands: torch.dtype,
    inputs: tuple[Tensor, Tensor, Tensor],
    scale: float,
    mask: Tensor | None = None,
    plan: Plan | None = None,
) -> Tensor:
    """What the operators do."""
    query, key, _ = inputs
    if not is_supported(*inputs, scale, mask):
        raise ValueError(f"our attention cannot take {query.dtype}{list(query.shape)} like this")
    if plan and (extra := key.shape[2] - query.shape[2]):  # a tile needs its place among the keys
        attended = attend(
            operands, (functional.pad(query, (0, 0, extra, 0)), *inputs[1:]), scale, mask, plan
        )
        return _output_for(query).copy_(attended[:, :, extra:])
    if plan:  # it chooses blocks for each head of the queries
        inputs = query, for_each_head(key, query), for_each_head(inputs[2], query)
    tensors = (*inputs, _output_for(query))
    with torch.cuda.device(query.device):
        kept = None if mask is None else kept_keys(mask.expand(len(key), *mask.shape[1:]))
        run = functools.partial(_launch, operands, tensors, scale, kept)
        if plan:
            attend_sparsely(tensors, scale, kept, operands, plan, run)
        else:
            run(None)
    return tensors[3]


def for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values that a group of heads shares, repeated."""
    group = query.shape[1] // x.shape[1]
    return x if group == 1 else x.repeat_interleave(group, dim=1)


def _launch(
    operands: torch.dtype,
    tensors: tuple[Tensor, Tensor, Tensor, Tensor],
    scale: float,
    kept: KeptKeys | None,
    sparsity: Sparsity | None,
) -> None:
    from .hopper.attention import attend as attend_bfloat16
    from .hopper.fp8_attention import attend as attend_fp8

    (query, key, value, out), counts = tensors, kept and kept.counts
    if operands == FP8:
        queries, keys, values = quantise_heads(query, key, value, FP8, scale, kept)
        attend_fp8(queries, keys, values, out, counts, sparsity)
    elif operands == torch.int8:
        queries, keys = quantise_heads(query, key, value, operands, scale, kept)
        attend_bfloat16(queries, keys, gathered(value, kept), out, scale, counts, sparsity)
    else:
        key, value = gathered(key, kept), gathered(value, kept)
        attend_bfloat16(query, key, value, out, scale, counts, sparsity)


def _operators(name: str, operands: torch.dtype, is_sparse: bool = False) -> tuple[Any, Any]:
    """Without a mask and with one. Exports call the first by its very schema."""

    def run(query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Any) -> Tensor:
        plan = plan_for(query, key) if is_sparse else None
        return attend(operands, (query, key, value), scale, mask, plan)

    def plain(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return run(query, key, value, scale, None)

    def masked(query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor) -> Tensor:
        if mask.dim() < 3:
            return run(query, key, value, scale, mask)
        with torch.cuda.device(query.device):
            counts = padding_of(mask)
        if counts is not None:  # torch gives zeros to a query with no key
            return run(query, key, value, scale, counts).mul_(counts[:, None, :, None])
        inputs = query, for_each_head(key, query), for_each_head(value, query), mask[:, None]
        attended = torch.ops.aten.scaled_dot_product_attention(*inputs, scale=scale)
        return _output_for(query).copy_(attended)

    def registered(own_name: str, call: Callable[..., Tensor]) -> Any:
        operator = torch.library.custom_op(f"bench_backends::{own_name}", call, mutates_args=())
        operator.register_fake(_output_for)
        return getattr(torch.ops.bench_backends, own_name).default

    return registered(name, plain), registered(f"masked_{name}", masked)


def _output_for(query: Tensor, *_: object) -> Tensor:
    """In the query's order of dimensions, as torch's is, so that merging heads copies nothing."""
    out = torch.empty_like(query)
    return out if out.stride(3) == 1 else query.new_empty(query.shape)


def _kernel(name: str, operands: torch.dtype, tolerance: float, keys: int) -> AttentionKernel:
    operators = _operators(name.replace("-", "_"), operands)
    return AttentionKernel(name, operands, *operators, tolerance, fewest_keys=keys)


FAST_ATTENTION = _kernel("fast-attention", torch.bfloat16, 0.01, 2048)
INT8_ATTENTION = _kernel("int8-attention", torch.int8, 0.03, 4096)
FP8_ATTENTION = _kernel("fp8-attention", FP8, 0.08, 2048)
_SPARSE_OPERATORS = {
    each.operands: _operators(f"sparse_{each.name.replace('-', '_')}", each.operands, True)
    for each in (FAST_ATTENTION, INT8_ATTENTION, FP8_ATTENTION)
}


def is_supported(
    query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None = None
) -> bool:
    tensors = (query, key, value)
    if not all(x.dim() == 4 and x.dtype == torch.bfloat16 and x.is_cuda for x in tensors):
        return False
    is_matched = key.shape == value.shape and len(query) == len(key) and key.numel() > 0
    is_matched = is_matched and query.shape[1] % key.shape[1] == 0
    is_matched = is_matched and query.shape[3] == key.shape[3] and query.shape[3] in HEAD_DIMS
    if mask is not None:
        row = {torch.bool: (key.shape[2],), torch.int32: ()}.get(mask.dtype, (-1,))
        is_matched = is_matched and mask.shape in ((1, *row), (key.shape[0], *row)) and mask.is_cuda
    is_together = query.device == key.device == value.device
    return is_matched and is_together and scale > 0 and query.numel() > 0


def is_faster(kernel: AttentionKernel, query: Tensor, key: Tensor) -> bool:
    keys = key.shape[2]
    is_enough = 4 * query.numel() * keys >= _FEWEST_FLOPS or (
        kernel.is_sparse and is_long(query, key)
    )
    return keys >= kernel.fewest_keys and is_enough


@functools.cache
def attention_obstacle(
    kernel: AttentionKernel, device: torch.device, head_dim: int, scale: float = 1 / 8
) -> str | None:
    """The kernel must agree with float64 on this card, with this Triton."""

    def check() -> tuple[float, float]:
        generator = torch.Generator(device).manual_seed(0)
        # More tiles than a GPU has programs.
        query, key, value = torch.randn(3, 2, 36, 600, head_dim, device=device, generator=generator)
        query = query * head_dim**-0.5 / scale
        query[1] = 128 * key[1]  # large enough for a second pass
        cases: list[Any] = [(query[:, :, :300], key, value, None)]
        if kernel.is_sparse:  # the mean stands in exactly for a block of equal keys
            block = KEY_BLOCK[kernel.operands]
            equal = key[:1, :, : 600 // block + 1].repeat_interleave(block, 2)[:, :, :600]
            cases.append((query[:1], equal, value[:1], Plan(density=0.3)))
        errors = []
        for query, key, value, plan in cases:
            inputs = query.bfloat16(), key.bfloat16(), value.bfloat16()
            query, key, value = (each.double() for each in inputs)
            expected = (query @ key.mT * scale).softmax(-1) @ value
            got = (
                attend(kernel.operands, inputs, scale, plan=plan)
                if plan
                else kernel(*inputs, scale)
            )
            errors.append(math.hypot(*map(hopper.relative_error, got, expected)))
        return float(torch.tensor(errors).max()), kernel.tolerance

    return (
        hopper.obstacle(device, check) if head_dim in HEAD_DIMS else f"takes no heads of {head_dim}"
    )
