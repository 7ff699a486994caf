"""Attention with one very wide head, as a decoder has it, by two matmuls.

Kernels that keep a tile of the output in registers run at a fifth of the card's speed there. The
logits stay in float32, as they do in those.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import launch
from .tiles import Pointer

_MOST_LOGITS = 2**26
"""At a time, so that a large picture needs no more memory."""
_KEY_TILE = tl.constexpr(4096)


def wide_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """All are `[batch, 1, tokens, head_dim]`."""
    out, keys = query.new_empty(query.shape), key.shape[2]
    rows, scale = max(1, _MOST_LOGITS // keys), query.shape[3] ** -0.5 / math.log(2)
    for queries, own_key, own_value, outs in zip(
        *(x[:, 0] for x in (query, key, value, out)), strict=True
    ):
        for part, place in zip(queries.split(rows), outs.split(rows), strict=True):
            logits = _in_float32(part, own_key.t())
            weights, sums = part.new_empty(logits.shape), logits.new_empty(len(part), 1)
            launch(_exponentials, (len(part),), logits, weights, sums, keys, scale, num_warps=8)
            torch.div(_in_float32(weights, own_value), sums, out=place)
    return out


def _in_float32(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cuda:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


@triton.jit
def _exponentials(
    logits: Pointer, weights: Pointer, sums: Pointer, keys: tl.tensor, scale: tl.tensor
) -> None:
    """Not divided by their sum, after which float16 could not hold them."""
    row, column = tl.program_id(0).to(tl.int64) * keys, tl.arange(0, _KEY_TILE)
    peaks, total = (
        tl.full([_KEY_TILE], -float("inf"), tl.float32),
        tl.zeros([_KEY_TILE], tl.float32),
    )
    for start in range(0, keys, _KEY_TILE):
        tile = tl.load(logits + row + start + column, start + column < keys, other=-float("inf"))
        peaks = tl.maximum(peaks, tile)
    peak = tl.max(peaks, 0)
    for start in range(0, keys, _KEY_TILE):
        tile = tl.load(logits + row + start + column, start + column < keys, other=-float("inf"))
        tile = tl.exp2((tile - peak) * scale)
        tl.store(weights + row + start + column, tile, start + column < keys)
        total += tile
    tl.store(sums + tl.program_id(0), tl.sum(total, 0))
