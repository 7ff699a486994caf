"""Queries, keys and values in 8 bits, as the attention kernels read them, in one launch.

Queries and keys are rotated alike, which spreads their outlier channels and leaves the logits
alone. Keys also lose their mean, which a softmax does not see.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .key_mask import KeptKeys, count_of, load_tokens
from .launching import launch
from .linear_8bit import FP8, LARGEST, Quantised, rotation_on
from .quantise import narrowed, peak_of, scale_for
from .sparsity import KEY_BLOCK, ROWS
from .tiles import Heads, Pointer, heads_of, times

_PEAK = {torch.int8: LARGEST[torch.int8], FP8: 22.0}
"""In fp8, the largest for which a logit cannot overflow float16."""
_LARGEST_FP8 = tl.constexpr(LARGEST[FP8])
SAMPLED_KEYS = tl.constexpr(64)
"""Any vector may be subtracted from the keys, so the mean of a few will do."""


def quantise_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dtype: torch.dtype,
    scale: float,
    kept: KeptKeys | None = None,
) -> list[Quantised]:
    """All are `[batch, heads, tokens, head_dim]`. Values are left out, unless `dtype` is fp8.

    Each query has its own scale, which includes the softmax's for a base of 2. Each block of values
    is transposed, since the tensor cores cannot do that for fp8.
    """
    (batch, heads, keys, head_dim), queries, block = key.shape, query.shape[2], KEY_BLOCK[dtype]
    blocks, group = triton.cdiv(keys, block), query.shape[1] // heads

    def empty(heads: int, rows: int, columns: int, scales: int) -> Quantised:
        return Quantised(
            query.new_empty(batch, heads, rows, columns, dtype=dtype),
            query.new_empty(batch, heads, scales, dtype=torch.float32),
        )

    outs = [empty(heads * group, queries, head_dim, queries), empty(heads, keys, head_dim, blocks)]
    if dtype == FP8:
        outs.append(empty(heads, blocks * head_dim, block, blocks))
    launch(
        _quantise_heads,
        (batch * heads, group * triton.cdiv(queries, block) + blocks * (len(outs) - 1)),
        *map(heads_of, (query, key, value)),
        kept,
        rotation_on(query.device, query.dtype, head_dim),
        tuple(outs),
        scale / math.log(2) / head_dim,
        heads,
        group,
        queries,
        keys,
        PEAK=_PEAK[dtype],
        BLOCK=block,
        HEAD_DIM=head_dim,
        maxnreg=168,  # for three programs on a multiprocessor
    )
    return outs


@triton.jit
def sampled_keys(
    key: Heads, kept: tl.tuple, heads: tl.tensor, keys: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """Those whose mean is subtracted, in the head that this program has."""
    spread = tl.arange(0, SAMPLED_KEYS) * count_of(kept, heads, keys) // SAMPLED_KEYS
    return load_tokens(key, kept, heads, spread, keys, HEAD_DIM)


@triton.jit(do_not_specialize=["heads", "group", "queries", "keys"])
def _quantise_heads(
    query: Heads,
    key: Heads,
    value: Heads,
    kept: tl.tuple,
    rotation: Pointer,
    outs: tl.tuple,
    factor: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    PEAK: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """A program takes one block of one of the three, for a head of the keys. Those take longest,
    and so come first.

    Its tiles are small, so that programs share a multiprocessor and overlap. A block is therefore
    read twice: for its scale, and again from the cache.
    """
    head, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    key_blocks, query_blocks = tl.cdiv(keys, BLOCK), tl.cdiv(queries, BLOCK)
    if block < key_blocks:
        matrix, count = _load_square(rotation, HEAD_DIM), count_of(kept, heads, keys)
        centre = tl.sum(times(sampled_keys(key, kept, heads, keys, HEAD_DIM), matrix), 0)
        centre, peaks = centre[None, :] / SAMPLED_KEYS, tl.zeros([ROWS], tl.float32)
        for start in tl.range(0, BLOCK, ROWS, num_stages=2):
            token = block * BLOCK + start + tl.arange(0, ROWS)
            tile = times(load_tokens(key, kept, heads, token, keys, HEAD_DIM), matrix) - centre
            own = tl.where(token < count, peak_of(tile, 1), 0.0)
            peaks = tl.maximum(peaks, own, tl.PropagateNan.ALL)
        scale = scale_for(peak_of(peaks), PEAK)
        tl.store(outs[1].scales + head * key_blocks + block, scale)
        for start in tl.range(0, BLOCK, ROWS, num_stages=2):
            token = block * BLOCK + start + tl.arange(0, ROWS)
            tile = times(load_tokens(key, kept, heads, token, keys, HEAD_DIM), matrix) - centre
            inside = token[:, None] < tl.maximum(count, 1)
            _store(outs[1][0], (head * keys + token) * HEAD_DIM, tile * (1 / scale), inside)
    elif block < key_blocks + group * query_blocks:
        matrix = _load_square(rotation, HEAD_DIM)
        member, block = (block - key_blocks) // query_blocks, (block - key_blocks) % query_blocks
        pointer, batch_stride, head_stride, token_stride = query
        pointer += member.to(tl.int64) * head_stride
        members = Heads(pointer, batch_stride, group.to(tl.int64) * head_stride, token_stride)
        for start in tl.range(0, BLOCK, ROWS, num_stages=2):
            token = block * BLOCK + start + tl.arange(0, ROWS)
            tile = times(load_tokens(members, None, heads, token, queries, HEAD_DIM), matrix)
            scales, row = (
                scale_for(peak_of(tile, 1), PEAK),
                (head * group + member) * queries + token,
            )
            tl.store(outs[0].scales + row, scales * factor, token < queries)
            inside = token[:, None] < queries
            _store(outs[0][0], row * HEAD_DIM, tile * (1 / scales)[:, None], inside)
    elif len(outs) > 2:
        block -= key_blocks + group * query_blocks
        _values(value, kept, outs[2], block, heads, keys, BLOCK, HEAD_DIM)


@triton.jit
def _values(
    value: Heads,
    kept: tl.tuple,
    out: Quantised,
    block: tl.tensor,
    heads: tl.tensor,
    keys: tl.tensor,
    BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    slot, peak = tl.arange(0, ROWS), 0.0
    # A thread has the logits of keys 0, 1, 8 and 9, and must give the weights of four in a row.
    token = block * BLOCK + slot // 16 * 16 + slot % 4 // 2 * 8 + slot % 16 // 4 * 2 + slot % 2
    for start in range(0, BLOCK, ROWS):
        tile = load_tokens(value, kept, heads, token + start, keys, HEAD_DIM)
        peak = tl.maximum(peak, tl.max(tl.abs(tile.to(tl.float32))))
    scale = scale_for(peak, _LARGEST_FP8)
    index = tl.program_id(0).to(tl.int64) * tl.cdiv(keys, BLOCK) + block
    tl.store(out.scales + index, scale)
    rows = (index * HEAD_DIM + tl.arange(0, HEAD_DIM)) * BLOCK
    for start in range(0, BLOCK, ROWS):
        tile = load_tokens(value, kept, heads, token + start, keys, HEAD_DIM)
        _store(out[0] + start, rows, tile.T.to(tl.float32) * (1 / scale), None)


@triton.jit
def _load_square(matrix: Pointer, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(matrix + tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :])


@triton.jit
def _store(out: Pointer, rows: tl.tensor, tile: tl.tensor, inside: tl.tensor) -> None:
    """`rows` are where each begins."""
    out += rows[:, None] + tl.arange(0, tile.shape[1])[None, :]
    tl.store(out, narrowed(tile, out.dtype.element_ty), inside)
