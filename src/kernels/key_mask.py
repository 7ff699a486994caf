"""A mask over keys, as the attention kernels take it: the keys that count are moved to the front.

Attention does not depend on the order of its keys. A kernel then needs only their number for each
sample, and never reads the others.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import launch
from .tiles import Heads, Pointer, heads_of

_MASK_TILE = tl.constexpr(4096)
_TOKEN_TILE = tl.constexpr(64)


class KeptKeys(NamedTuple):
    tokens: Pointer
    """`[batch, keys]`. A row starts with the numbers of the keys that count."""
    counts: Pointer


def kept_keys(mask: Tensor) -> KeptKeys:
    """`mask` is `[batch, keys]`, and true for those that count."""
    batch, keys = mask.shape
    kept = KeptKeys(*(mask.new_empty(shape, dtype=torch.int32) for shape in (mask.shape, batch)))
    launch(_kept_keys, (batch,), mask.contiguous(), kept, keys, num_warps=8)
    return kept


def gathered(x: Tensor, kept: KeptKeys | None) -> Tensor:
    """Keys or values, as `[batch, heads, tokens, head_dim]`. Zeros follow those that count."""
    if kept is None:
        return x
    batch, heads, tokens, head_dim = x.shape
    out, grid = x.new_empty(x.shape), (batch * heads, triton.cdiv(tokens, _TOKEN_TILE.value))
    launch(_gathered, grid, heads_of(packed_heads(x)), kept, out, heads, tokens, HEAD_DIM=head_dim)
    return out


def packed_heads(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


@triton.jit
def count_of(kept: KeptKeys, heads: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """For the sample of the head that this program has."""
    if kept is not None:
        tokens = tl.load(kept.counts + tl.program_id(0) // heads)
    return tokens


@triton.jit
def load_tokens(
    x: Heads,
    kept: KeptKeys,
    heads: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Of the head that this program has. `token` numbers only those that count."""
    pointer, batch_stride, head_stride, token_stride = x
    head, inside = tl.program_id(0).to(tl.int64), token < count_of(kept, heads, tokens)
    if kept is not None:
        token = tl.load(kept.tokens + head // heads * tokens + token, inside, other=0)
    pointer += head // heads * batch_stride + head % heads * head_stride
    pointer += token.to(tl.int64)[:, None] * token_stride + tl.arange(0, HEAD_DIM)[None, :]
    return tl.load(pointer, inside[:, None], other=0.0)


@triton.jit(do_not_specialize=["keys"])
def _kept_keys(mask: Pointer, kept: KeptKeys, keys: tl.tensor) -> None:
    row, count = tl.program_id(0).to(tl.int64) * keys, 0
    for start in range(0, keys, _MASK_TILE):
        token = start + tl.arange(0, _MASK_TILE)
        counts = tl.load(mask + row + token, token < keys, other=0).to(tl.int32)
        tl.store(kept.tokens + row + count + tl.cumsum(counts, 0) - 1, token, counts != 0)
        count += tl.sum(counts, 0)
    tl.store(kept.counts + tl.program_id(0), count)


@triton.jit(do_not_specialize=["heads", "tokens"])
def _gathered(
    x: Heads,
    kept: KeptKeys,
    out: Pointer,
    heads: tl.tensor,
    tokens: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    token = tl.program_id(1) * _TOKEN_TILE + tl.arange(0, _TOKEN_TILE)
    row = tl.program_id(0).to(tl.int64) * tokens + token[:, None]
    tile = load_tokens(x, kept, heads, token, tokens, HEAD_DIM)
    tl.store(out + row * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :], tile, token[:, None] < tokens)
