"""A mask over keys, as the attention kernels take it: the keys that count are moved to the front.

Attention does not depend on the order of its keys. A kernel then needs only their number for each
sample, and never reads the others.
"""

from typing import NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import launch
from .tiles import Heads, Pointer, heads_of

_MASK_TILE = tl.constexpr(4096)
_TOKEN_TILE = tl.constexpr(64)


class ListedKeys(NamedTuple):
    tokens: Pointer
    """`[batch, keys]`. A row starts with the numbers of the keys that count."""
    counts: Pointer


class FirstKeys(NamedTuple):
    """Nothing is moved, so the keys and values after these must be finite."""

    counts: Pointer


KeptKeys: TypeAlias = ListedKeys | FirstKeys
"""A kernel's signature can only call it a tuple."""


def kept_keys(mask: Tensor) -> KeptKeys:
    """`mask` is `[batch, keys]`, and true for those that count, or `[batch]` with their number."""
    if mask.dim() == 1:
        return FirstKeys(mask.contiguous())
    batch, keys = mask.shape
    kept = ListedKeys(*(mask.new_empty(shape, dtype=torch.int32) for shape in (mask.shape, batch)))
    launch(_kept_keys, (batch,), mask.contiguous(), kept, keys, num_warps=8)
    return kept


def padding_of(mask: Tensor) -> Tensor | None:
    """The tokens that count, if a `[batch, tokens, tokens]` mask pairs each of them with each other
    and nothing else. It waits for the GPU, so it cannot tell within a CUDA graph."""
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    (batch, tokens, _), counts = mask.shape, mask.diagonal(dim1=1, dim2=2).contiguous()
    differs = mask.new_zeros((), dtype=torch.int32)
    launch(_compare_with_pairs, (batch * tokens,), mask.contiguous(), counts, differs, tokens)
    return None if differs.item() else counts


def gathered(x: Tensor, kept: KeptKeys | None) -> Tensor:
    """Keys or values, as `[batch, heads, tokens, head_dim]`. Zeros follow those that count."""
    if not isinstance(kept, ListedKeys):
        return x
    batch, heads, tokens, head_dim = x.shape
    out, grid = x.new_empty(x.shape), (batch * heads, triton.cdiv(tokens, _TOKEN_TILE.value))
    launch(_gathered, grid, heads_of(x), kept, out, heads, tokens, HEAD_DIM=head_dim)
    return out


@triton.jit
def count_of(kept: tl.tuple, heads: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """For the sample of the head that this program has."""
    if kept is not None:
        tokens = tl.load(kept.counts + tl.program_id(0) // heads)
    return tokens


@triton.jit
def load_tokens(
    x: Heads,
    kept: tl.tuple,
    heads: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Of the head that this program has. `token` numbers only those that count."""
    inside = token < count_of(kept, heads, tokens)
    token = place_of(token, kept, heads, tokens, inside)
    return tl.load(token_pointers(x, heads, token, HEAD_DIM), inside[:, None], other=0.0)


@triton.jit
def place_of(
    token: tl.tensor, kept: tl.tuple, heads: tl.tensor, tokens: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Among all tokens, those that do not count included."""
    if kept is not None and len(kept) > 1:
        sample = (tl.program_id(0) // heads).to(tl.int64)
        token = tl.load(kept[0] + sample * tokens + token, inside, other=0)
    return token


@triton.jit
def token_pointers(x: Heads, heads: tl.tensor, token: tl.tensor, HEAD_DIM: tl.constexpr) -> Pointer:
    pointer, batch_stride, head_stride, token_stride = x
    sample, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    pointer += sample.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride
    return pointer + token.to(tl.int64)[:, None] * token_stride + tl.arange(0, HEAD_DIM)[None, :]


@triton.jit(do_not_specialize=["keys"])
def _kept_keys(mask: Pointer, kept: ListedKeys, keys: tl.tensor) -> None:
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
    kept: tl.tuple,
    out: Pointer,
    heads: tl.tensor,
    tokens: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    token = tl.program_id(1) * _TOKEN_TILE + tl.arange(0, _TOKEN_TILE)
    row = tl.program_id(0).to(tl.int64) * tokens + token[:, None]
    tile = load_tokens(x, kept, heads, token, tokens, HEAD_DIM)
    tl.store(out + row * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :], tile, token[:, None] < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _compare_with_pairs(
    mask: Pointer, counts: Pointer, differs: Pointer, tokens: tl.tensor
) -> None:
    row = tl.program_id(0).to(tl.int64)
    is_wrong, own = tl.zeros([_MASK_TILE], tl.int1), tl.load(counts + row)
    for start in range(0, tokens, _MASK_TILE):
        key = start + tl.arange(0, _MASK_TILE)
        expected = own & tl.load(counts + row // tokens * tokens + key, key < tokens, other=0)
        is_wrong |= expected != tl.load(mask + row * tokens + key, key < tokens, other=0)
    tl.store(differs, 1, tl.max(is_wrong.to(tl.int32)) != 0)
