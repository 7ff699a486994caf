"""Queries, keys and values in 8 bits, as the attention kernels read them.

Queries and keys are rotated alike, which spreads their outlier channels and leaves the logits
alone. Keys also lose their mean, which a softmax does not see.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .key_mask import KeptKeys, count_of, load_tokens, packed_heads
from .launching import launch
from .linear_8bit import FP8, LARGEST, Quantised, rotation_on
from .quantise import narrowed, peak_of, scale_for, times
from .tiles import Heads, Pointer, heads_of

KEY_BLOCK = {torch.int8: 128, FP8: 256}
"""How many keys, or values, share a scale. Each query has its own."""

_PEAK = {torch.int8: LARGEST[torch.int8], FP8: 22.0}
"""In fp8, the largest for which a logit cannot overflow float16."""
_LARGEST_FP8 = tl.constexpr(LARGEST[FP8])
_SAMPLED_KEYS = tl.constexpr(64)
"""Any vector may be subtracted from the keys, so the mean of a few will do."""
_QUERY_BLOCK = 64
_BLOCKS_A_PROGRAM = tl.constexpr(4)


def quantise_queries(query: Tensor, dtype: torch.dtype, scale: float) -> Quantised:
    """`[batch, heads, tokens, head_dim]`. Their scales include the softmax's, for a base of 2."""
    factor = scale / math.log(2) / query.shape[3]
    return _rotated(query, dtype, factor, _QUERY_BLOCK, None, is_key=False)


def quantise_keys(key: Tensor, dtype: torch.dtype, kept: KeptKeys | None = None) -> Quantised:
    return _rotated(key, dtype, 1.0, KEY_BLOCK[dtype], kept, is_key=True)


def quantise_values(value: Tensor, kept: KeptKeys | None = None) -> Quantised:
    """Each block is transposed, since the tensor cores cannot do that for fp8."""
    (batch, heads, tokens, head_dim), block = value.shape, KEY_BLOCK[FP8]
    blocks = triton.cdiv(tokens, block)
    out = Quantised(
        value.new_empty(batch, heads, blocks * head_dim, block, dtype=FP8),
        value.new_empty(batch, heads, blocks, dtype=torch.float32),
    )
    sizes = {"BLOCK": block, "HEAD_DIM": head_dim, "num_warps": 8}
    launch(
        _quantise_values,
        (batch * heads, blocks),
        heads_of(packed_heads(value)),
        kept,
        *out,
        heads,
        tokens,
        **sizes,
    )
    return out


def _rotated(
    x: Tensor, dtype: torch.dtype, factor: float, block: int, kept: KeptKeys | None, is_key: bool
) -> Quantised:
    batch, heads, tokens, head_dim = x.shape
    blocks = triton.cdiv(tokens, block)
    out = Quantised(
        x.new_empty(x.shape, dtype=dtype),
        x.new_empty(batch, heads, blocks if is_key else tokens, dtype=torch.float32),
    )
    launch(
        _quantise_rotated,
        (batch * heads, triton.cdiv(blocks, _BLOCKS_A_PROGRAM.value)),
        heads_of(packed_heads(x)),
        kept,
        rotation_on(x.device, x.dtype, head_dim),
        *out,
        factor,
        heads,
        tokens,
        IS_KEY=is_key,
        PEAK=_PEAK[dtype],
        BLOCK=block,
        HEAD_DIM=head_dim,
        num_warps=8 if is_key else 4,
    )
    return out


@triton.jit(do_not_specialize=["heads", "tokens"])
def _quantise_rotated(
    x: Heads,
    kept: KeptKeys,
    rotation: Pointer,
    out: Pointer,
    scales: Pointer,
    factor: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    IS_KEY: tl.constexpr,
    PEAK: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    head, feature = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_DIM)
    first, blocks = tl.program_id(1) * _BLOCKS_A_PROGRAM, tl.cdiv(tokens, BLOCK)
    matrix = tl.load(rotation + feature[:, None] * HEAD_DIM + feature[None, :])
    count = count_of(kept, heads, tokens)
    if IS_KEY:
        spread = tl.arange(0, _SAMPLED_KEYS) * count // _SAMPLED_KEYS
        sampled = load_tokens(x, kept, heads, spread, tokens, HEAD_DIM)
        mean = tl.sum(times(sampled, matrix), 0)[None, :] / _SAMPLED_KEYS
    for block in tl.range(first, tl.minimum(first + _BLOCKS_A_PROGRAM, blocks), num_stages=2):
        token = block * BLOCK + tl.arange(0, BLOCK)
        row, inside = head * tokens + token[:, None], (token < tl.maximum(count, 1))[:, None]
        tile = times(load_tokens(x, kept, heads, token, tokens, HEAD_DIM), matrix)
        if IS_KEY:
            tile -= mean
            scale = scale_for(peak_of(tl.where(inside, peak_of(tile, 1)[:, None], 0)), PEAK)
            tl.store(scales + head * blocks + block, scale * factor)
        else:
            scale = scale_for(peak_of(tile, 1)[:, None], PEAK)
            tl.store(scales + row, scale * factor, inside)
        tile = narrowed(tile * (1 / scale), out.dtype.element_ty)
        tl.store(out + row * HEAD_DIM + feature[None, :], tile, inside)


@triton.jit(do_not_specialize=["heads", "tokens"])
def _quantise_values(
    x: Heads,
    kept: KeptKeys,
    out: Pointer,
    scales: Pointer,
    heads: tl.tensor,
    tokens: tl.tensor,
    BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    slot, block = tl.arange(0, BLOCK), tl.program_id(1)
    # A thread has the logits of keys 0, 1, 8 and 9, and must give the weights of four in a row.
    token = slot // 16 * 16 + slot % 4 // 2 * 8 + slot % 16 // 4 * 2 + slot % 2
    tile = load_tokens(x, kept, heads, block * BLOCK + token, tokens, HEAD_DIM).T.to(tl.float32)
    scale = scale_for(tl.max(tl.abs(tile)), _LARGEST_FP8)
    index = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + block
    tl.store(scales + index, scale)
    rows = index * HEAD_DIM + tl.arange(0, HEAD_DIM)
    tl.store(out + rows[:, None] * BLOCK + slot[None, :], tile * (1 / scale))
