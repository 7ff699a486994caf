"""Attention in bfloat16 on Hopper, in Gluon: one persistent kernel with specialised warps.

Softmax is the same whatever is subtracted from a row, and bfloat16 has the range of float32. The
first pass therefore subtracts only the maximum of the first block of keys, and never rescales its
output. A tile in which that overflowed is done again with FlashAttention's running maximum.

One warp copies blocks of Q, K and V into shared memory. Two warpgroups each take half of a tile's
queries, and compute one block's exponentials while the tensor cores work on the block before it.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

_ROWS = gl.constexpr(64)
"""Queries of one warpgroup. A tile has twice as many."""
_KEYS = gl.constexpr(128)
_LARGEST_SUM = gl.constexpr(2.0**100)
_LARGEST_FLOAT = gl.constexpr(torch.finfo(torch.float32).max)
_TMA_ALIGNMENT = 8  # values, which are 16 bytes

_async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # renamed


class _Ring(NamedTuple):
    """Buffers in shared memory, with barriers that say when each is full and when it is free."""

    buffers: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


class _Rings(NamedTuple):
    query: _Ring
    key: _Ring
    value: _Ring


class _Work(NamedTuple):
    heads: gl.tensor
    queries: gl.tensor
    keys: gl.tensor
    tiles: gl.tensor
    overflowed: gl.tensor
    """A flag for each half of each tile."""
    checked: gl.shared_memory_descriptor
    """The barrier at which both warpgroups have written their flags."""


class _Output(NamedTuple):
    pointer: gl.tensor
    batch_stride: gl.tensor
    head_stride: gl.tensor
    token_stride: gl.tensor


class _Place(NamedTuple):
    batch: gl.tensor
    head: gl.tensor
    first_query: gl.tensor


def attend(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, scale: float, programs: int, **more: Any
) -> Any:
    """All are `[batch, heads, tokens, head_dim]`, and `scale` is positive. Returns the binary."""
    batch, heads, queries, _ = query.shape
    tiles = batch * heads * -(-queries // (2 * _ROWS.value))
    return _attention.run(
        _described(query, _ROWS.value),
        _described(key, _KEYS.value),
        _described(value, _KEYS.value),
        out,
        *(step * (size > 1) for size, step in zip(out.shape[:3], out.stride(), strict=False)),
        torch.empty(tiles, 2, dtype=torch.int32, device=query.device),
        scale * math.log2(math.e),
        heads,
        queries,
        key.shape[2],
        tiles,
        **{"STAGES": 3, "warmup": False} | more,
        grid=(min(programs, tiles),),
        num_warps=4,
        maxnreg=168,
    )


def _described(x: Tensor, rows: int) -> TensorDescriptor:
    """Copies by TMA give zeros past the last token, and so never read a neighbour's values."""
    steps = [stride for size, stride in zip(x.shape[:3], x.stride(), strict=False) if size > 1]
    is_aligned = all(step and step % _TMA_ALIGNMENT == 0 for step in steps)
    if not is_aligned or x.stride(3) != 1 or x.data_ptr() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
    strides = [s if size > 1 else x.shape[3] for size, s in zip(x.shape, x.stride(), strict=True)]
    block = [1, 1, rows, x.shape[3]]
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
    return TensorDescriptor(x, list(x.shape), strides, block, layout)


@gluon.jit(do_not_specialize=["heads", "queries", "keys", "tiles"])
def _attention(
    query: tma.tensor_descriptor,
    key: tma.tensor_descriptor,
    value: tma.tensor_descriptor,
    out: gl.tensor,
    batch_stride: gl.tensor,
    head_stride: gl.tensor,
    token_stride: gl.tensor,
    overflowed: gl.tensor,
    scale: gl.tensor,
    heads: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    tiles: gl.tensor,
    STAGES: gl.constexpr,
) -> None:
    rings = _Rings(_ring(query, 2, 1), _ring(key, STAGES, 2), _ring(value, STAGES, 2))
    checked = _barriers(1, 2).index(0)
    work = _Work(heads, queries, keys, tiles, overflowed, checked)
    output = _Output(out, batch_stride, head_stride, token_stride)
    first: gl.constexpr = 0
    second: gl.constexpr = 1
    gl.warp_specialize(
        [
            (_consume, (rings, work, output, scale, first)),
            (_consume, (rings, work, output, scale, second)),
            (_produce, (rings, work, query, key, value)),
        ],
        [4, 1],
        [240, 24],
    )


@gluon.jit
def _ring(source: tma.tensor_descriptor, SLOTS: gl.constexpr, READERS: gl.constexpr) -> _Ring:
    shape: gl.constexpr = [SLOTS] + source.block_type.shape  # noqa: RUF005 - Triton has no `*`
    buffers = gl.allocate_shared_memory(source.dtype, shape, source.layout)
    return _Ring(buffers, _barriers(SLOTS, 1), _barriers(SLOTS, READERS))


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def _fill(
    ring: _Ring,
    turn: gl.tensor,
    source: tma.tensor_descriptor,
    batch: gl.tensor,
    head: gl.tensor,
    token: gl.tensor,
) -> None:
    """`turn` counts the blocks that have gone through the ring."""
    buffers, full, free = ring
    slot, lap = turn % buffers.shape[0], turn // buffers.shape[0]
    mbarrier.wait(free.index(slot), (lap & 1) ^ 1)
    mbarrier.expect(full.index(slot), source.block_type.nbytes)
    place = [batch, head, token, 0]
    _async_load(source, place, full.index(slot), buffers.index(slot))


@gluon.jit
def _take(ring: _Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    buffers, full, _ = ring
    slot, lap = turn % buffers.shape[0], turn // buffers.shape[0]
    mbarrier.wait(full.index(slot), lap & 1)
    return buffers.index(slot).reshape([buffers.shape[3], buffers.shape[4]])


@gluon.jit
def _release(ring: _Ring, turn: gl.tensor) -> None:
    buffers, _, free = ring
    mbarrier.arrive(free.index(turn % buffers.shape[0]))


@gluon.jit
def _place_of(tile: gl.tensor, work: _Work) -> _Place:
    heads, per_head = work.heads, gl.cdiv(work.queries, 2 * _ROWS)
    return _Place(tile // per_head // heads, tile // per_head % heads, tile % per_head * 2 * _ROWS)


@gluon.jit
def _has_overflowed(tile: gl.tensor, work: _Work) -> gl.tensor:
    halves = work.overflowed + 2 * tile
    return (gl.load(halves, volatile=True) | gl.load(halves + 1, volatile=True)) != 0


@gluon.jit
def _produce(
    rings: _Rings,
    work: _Work,
    query: tma.tensor_descriptor,
    key: tma.tensor_descriptor,
    value: tma.tensor_descriptor,
) -> None:
    done = 0
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        _load_tile(rings, work, query, key, value, tile, done)
        done += 1
    mbarrier.wait(work.checked, 0)
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        if _has_overflowed(tile, work):
            _load_tile(rings, work, query, key, value, tile, done)
            done += 1


@gluon.jit
def _load_tile(
    rings: _Rings,
    work: _Work,
    query: tma.tensor_descriptor,
    key: tma.tensor_descriptor,
    value: tma.tensor_descriptor,
    tile: gl.tensor,
    done: gl.tensor,
) -> None:
    batch, head, row = _place_of(tile, work)
    for half in gl.static_range(2):
        _fill(rings.query, 2 * done + half, query, batch, head, row + half * _ROWS)
    # Backwards, so that the one block that may need a mask comes before the main loop.
    blocks = gl.cdiv(work.keys, _KEYS)
    for block in range(blocks):
        turn, token = done * blocks + block, (blocks - 1 - block) * _KEYS
        _fill(rings.key, turn, key, batch, head, token)
        _fill(rings.value, turn, value, batch, head, token)


@gluon.jit
def _consume(
    rings: _Rings, work: _Work, output: _Output, scale: gl.tensor, HALF: gl.constexpr
) -> None:
    done = 0
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        _attend_tile(rings, work, output, scale, tile, done, HALF, RUNNING_MAXIMUM=False)
        done += 1
    mbarrier.arrive(work.checked)
    mbarrier.wait(work.checked, 0)
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        if _has_overflowed(tile, work):
            _attend_tile(rings, work, output, scale, tile, done, HALF, RUNNING_MAXIMUM=True)
            done += 1


@gluon.jit
def _attend_tile(
    rings: _Rings,
    work: _Work,
    output: _Output,
    scale: gl.tensor,
    tile: gl.tensor,
    done: gl.tensor,
    HALF: gl.constexpr,
    RUNNING_MAXIMUM: gl.constexpr,
) -> None:
    queries, keys, values = rings
    HEAD_DIM: gl.constexpr = queries.buffers.shape[4]
    logit_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _KEYS, 16])
    out_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD_DIM, 16])
    weight_layout: gl.constexpr = gl.DotOperandLayout(0, out_layout, 2)
    out_rows: gl.constexpr = gl.SliceLayout(1, out_layout)
    zeros = gl.zeros([_ROWS, _KEYS], gl.float32, logit_layout)
    out = gl.zeros([_ROWS, HEAD_DIM], gl.float32, out_layout)
    blocks = gl.cdiv(work.keys, _KEYS)
    first_turn, last_turn = done * blocks, done * blocks + blocks - 1

    query = _take(queries, 2 * done + HALF)  # in registers, it would spill
    key = _take(keys, first_turn).permute((1, 0))
    logits = warpgroup_mma_wait(0, [warpgroup_mma(query, key, zeros, use_acc=False, is_async=True)])
    _release(keys, first_turn)
    is_key = gl.arange(0, _KEYS, gl.SliceLayout(0, logit_layout)) < work.keys - (blocks - 1) * _KEYS
    logits = gl.where(is_key[None, :], logits, -float("inf"))
    top = gl.maximum(gl.max(logits, 1), -_LARGEST_FLOAT)
    weights = _weights(logits, top, scale, RUNNING_MAXIMUM)
    sums, shrink = _partial_sums(weights), gl.full_like(top, 1.0)

    for turn in range(first_turn, last_turn):
        key, value = _take(keys, turn + 1).permute((1, 0)), _take(values, turn)
        rounded = gl.convert_layout(weights.to(gl.bfloat16), weight_layout)
        if RUNNING_MAXIMUM:
            out *= gl.convert_layout(shrink, out_rows)[:, None]
        next_logits = warpgroup_mma(query, key, zeros, use_acc=False, is_async=True)
        next_out = warpgroup_mma(rounded, value, out, is_async=True)
        logits = warpgroup_mma_wait(1, [next_logits])
        if RUNNING_MAXIMUM:
            new_top = gl.maximum(top, gl.max(logits, 1))
            shrink, top = gl.exp2((top - new_top) * scale), new_top
            sums *= gl.convert_layout(shrink, gl.SliceLayout(1, sums.type.layout))[:, None]
        weights = _weights(logits, top, scale, RUNNING_MAXIMUM)
        sums += _partial_sums(weights)
        _take(values, turn)  # its branch keeps ptxas from moving the wait above the exponentials
        out = warpgroup_mma_wait(0, [next_out])
        _release(keys, turn + 1)
        _release(values, turn)

    _release(queries, 2 * done + HALF)
    if RUNNING_MAXIMUM:
        out *= gl.convert_layout(shrink, out_rows)[:, None]
    rounded = gl.convert_layout(weights.to(gl.bfloat16), weight_layout)
    next_out = warpgroup_mma(rounded, _take(values, last_turn), out, is_async=True)
    out = warpgroup_mma_wait(0, [next_out])
    _release(values, last_turn)
    _store(
        out, gl.convert_layout(gl.sum(sums, 1), out_rows), work, output, tile, HALF, RUNNING_MAXIMUM
    )


@gluon.jit
def _weights(
    logits: gl.tensor, top: gl.tensor, scale: gl.tensor, IS_FINAL: gl.constexpr
) -> gl.tensor:
    """One fused multiply-add is quicker, but with huge logits it misses zero at the maximum."""
    if IS_FINAL:
        return gl.exp2((logits - top[:, None]) * scale)
    else:  # noqa: RET505 - Triton 3.6 goes on past a return
        return gl.exp2(logits * scale - (top * scale)[:, None])


@gluon.jit
def _partial_sums(weights: gl.tensor) -> gl.tensor:
    """Four for each row, since four threads hold it. They are added up only at the end."""
    by_thread = weights.reshape([_ROWS, _KEYS // 8, 4, 2]).permute([0, 2, 1, 3])
    return gl.sum(by_thread.reshape([_ROWS, 4, _KEYS // 4]), 2)


@gluon.jit
def _store(
    out: gl.tensor,
    sums: gl.tensor,
    work: _Work,
    output: _Output,
    tile: gl.tensor,
    HALF: gl.constexpr,
    IS_FINAL: gl.constexpr,
) -> None:
    pointer, batch_stride, head_stride, token_stride = output
    batch, head, first_row = _place_of(tile, work)
    rows = first_row + HALF * _ROWS + gl.arange(0, _ROWS, sums.type.layout)
    columns = gl.arange(0, out.shape[1], gl.SliceLayout(0, out.type.layout))
    pointer += batch.to(gl.int64) * batch_stride + head.to(gl.int64) * head_stride
    pointer += rows.to(gl.int64)[:, None] * token_stride + columns[None, :]
    gl.store(pointer, (out * (1 / sums)[:, None]).to(gl.bfloat16), (rows < work.queries)[:, None])
    if not IS_FINAL:
        # The first block's largest weight is about 1. NaN fails each of these.
        is_in_range = (sums > 0.25) & (sums < _LARGEST_SUM)
        is_in_range &= gl.sum(gl.abs(out), 1) < _LARGEST_FLOAT
        gl.store(work.overflowed + 2 * tile + HALF, gl.max(gl.where(is_in_range, 0, 1), 0))
