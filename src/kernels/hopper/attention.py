"""Attention with values in bfloat16, and with queries and keys in bfloat16 or int8.

Softmax is the same whatever is subtracted from a row, and bfloat16 has the range of float32. The
first pass therefore subtracts only the maximum of the first block of keys, and never rescales its
output. A tile in which that left the range is done again with FlashAttention's running maximum.
"""

import math
from typing import NamedTuple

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

from ..launching import launch
from ..linear_8bit import Quantised
from ..sparsity import KEY_BLOCK, ROWS, Sparsity, tile_rows
from ..tiles import Heads, heads_of
from . import programs_on
from .attention_tiles import (
    LARGEST_FLOAT,
    UNSPECIALISED,
    Place,
    Progress,
    Rings,
    Sources,
    Work,
    block_at,
    block_scales,
    load_query_scales,
    load_tile,
    masked,
    past_tile,
    place_of,
    rings_for,
    rounded_product,
    store_rows,
    work_for,
)
from .epilogues import by_row
from .pipeline import barriers, make_tma_descriptor, mma_layout, release, take

_KEYS = gl.constexpr(KEY_BLOCK[torch.int8])
_SMALLEST_SUM = gl.constexpr(2.0**-60)
_LARGEST_SUM = gl.constexpr(2.0**100)


class _Scales(NamedTuple):
    """What turns a logit into a power of two: one number, or those of int8, or none at all."""

    common: gl.tensor
    query: gl.tensor
    key: gl.tensor


class OverflowFlags(NamedTuple):
    must_repeat: gl.tensor
    """A flag for each warpgroup of each tile."""
    written: gl.shared_memory_descriptor


def attend(
    query: Tensor | Quantised,
    key: Tensor | Quantised,
    value: Tensor,
    out: Tensor,
    scale: float,
    key_counts: Tensor | None,
    sparsity: Sparsity | None,
) -> None:
    """All are `[batch, heads, tokens, head_dim]`. `scale` is positive, and part of int8's own."""
    scales = _Scales(None if scale == math.log(2) else scale / math.log(2), None, None)
    if isinstance(query, Quantised) and isinstance(key, Quantised):
        scales, query, key = _Scales(None, query.scales, key.scales), query.values, key.values
    assert isinstance(query, Tensor)
    assert isinstance(key, Tensor)
    head_dim = query.shape[3]
    groups = tile_rows(query.dtype, head_dim) // ROWS.value
    work = work_for(query, key, key_counts, sparsity)
    launch(
        _attention,
        (min(programs_on(out.device), work.tiles),),
        make_tma_descriptor(query, ROWS.value, head_dim),
        make_tma_descriptor(key, _KEYS.value, head_dim),
        make_tma_descriptor(value, _KEYS.value, head_dim),
        heads_of(out),
        scales,
        out.new_empty(work.tiles, groups, dtype=torch.int32),
        *work,
        GROUPS=groups,
        num_warps=4,
        maxnreg=168 if groups == 2 else 128,
    )


@gluon.jit(do_not_specialize=UNSPECIALISED)
def _attention(
    query: tma.tensor_descriptor,
    key: tma.tensor_descriptor,
    value: tma.tensor_descriptor,
    output: Heads,
    scales: _Scales,
    must_repeat: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    tiles: gl.tensor,
    key_counts: gl.tensor,
    is_masked: gl.tensor,
    sparsity: Sparsity,
    GROUPS: gl.constexpr,
) -> None:
    sources = Sources(query, key, value)
    work = Work(heads, group, queries, keys, tiles, key_counts, is_masked, sparsity)
    rings = rings_for(sources, GROUPS, 2 if key.block_type.nbytes > 2**14 else 3)  # as measured
    overflow = OverflowFlags(must_repeat, barriers(1, GROUPS).index(0))
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_consume, (rings, work, overflow, output, scales, gl.constexpr(0))),
                (_consume, (rings, work, overflow, output, scales, gl.constexpr(1))),
                (_produce, (rings, work, overflow, sources)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (rings, work, overflow, output, scales, gl.constexpr(0))),
                (_consume, (rings, work, overflow, output, scales, gl.constexpr(1))),
                (_consume, (rings, work, overflow, output, scales, gl.constexpr(2))),
                (_produce, (rings, work, overflow, sources)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


@gluon.jit
def _must_repeat(tile: gl.tensor, rings: Rings, overflow: OverflowFlags) -> gl.tensor:
    GROUPS: gl.constexpr = rings.query.buffers.shape[0]
    flags = 0
    for group in gl.static_range(GROUPS):
        flags |= gl.load(overflow.must_repeat + GROUPS * tile + group, volatile=True)
    return flags != 0


@gluon.jit
def _produce(rings: Rings, work: Work, overflow: OverflowFlags, sources: Sources) -> None:
    done = Progress(gl.to_tensor(0), gl.to_tensor(0))
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        done = load_tile(rings, work, sources, tile, done)
    mbarrier.wait(overflow.written, 0)
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        if _must_repeat(tile, rings, overflow):
            done = load_tile(rings, work, sources, tile, done)


@gluon.jit
def _consume(
    rings: Rings,
    work: Work,
    overflow: OverflowFlags,
    output: Heads,
    scales: _Scales,
    GROUP: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = rings.query.buffers.shape[0]
    done = Progress(gl.to_tensor(0), gl.to_tensor(0))
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        place = place_of(tile, rings, work, GROUP)
        out, sums = _attend_rows(rings, work, output, scales, place, done, GROUP, False)
        is_in_range = (sums > _SMALLEST_SUM) & (sums < _LARGEST_SUM)  # NaN fails each of these
        is_in_range &= gl.sum(gl.abs(out), 1) < LARGEST_FLOAT
        flag = gl.max(gl.where(is_in_range, 0, 1), 0)
        gl.store(overflow.must_repeat + GROUPS * tile + GROUP, flag)
        done = past_tile(done, place)
    mbarrier.arrive(overflow.written)
    mbarrier.wait(overflow.written, 0)
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        if _must_repeat(tile, rings, overflow):
            place = place_of(tile, rings, work, GROUP)
            _attend_rows(rings, work, output, scales, place, done, GROUP, True)
            done = past_tile(done, place)


@gluon.jit
def _attend_rows(
    rings: Rings,
    work: Work,
    output: Heads,
    scales: _Scales,
    place: Place,
    done: Progress,
    GROUP: gl.constexpr,
    RUNNING_MAXIMUM: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Stores them, and returns the weighted values and the sums of their weights. One block's
    exponentials are computed while the tensor cores weigh the values of the block before."""
    queries, keys, values = rings
    HEAD_DIM: gl.constexpr = queries.buffers.shape[4]
    IS_INT8: gl.constexpr = scales.key is not None
    logit_layout: gl.constexpr = mma_layout(4, _KEYS, queries.buffers.dtype)
    out_layout: gl.constexpr = mma_layout(4, HEAD_DIM, gl.bfloat16)
    p_layout: gl.constexpr = gl.DotOperandLayout(0, out_layout, 2)
    zeros = gl.zeros([ROWS, _KEYS], gl.int32 if IS_INT8 else gl.float32, logit_layout)
    out = gl.zeros([ROWS, HEAD_DIM], gl.float32, out_layout)
    first_iteration, last_iteration = done.blocks, done.blocks + place.blocks - 1
    first_block = block_at(0, place, work, _KEYS)
    query_turn = queries.buffers.shape[0] * done.tiles + GROUP
    scale = gl.full([ROWS], 1.0, gl.float32, gl.SliceLayout(1, logit_layout))
    if IS_INT8:
        query_scales = load_query_scales(scales.query, place, work, logit_layout)
        key_scales = block_scales(scales.key, place, work, _KEYS)
        scale = query_scales * gl.load(key_scales + first_block)
    elif scales.common is not None:
        scale *= scales.common

    query = take(queries, query_turn)  # in registers, it would spill
    key = take(keys, first_iteration).permute((1, 0))
    next_logits = warpgroup_mma(query, key, zeros, use_acc=False, is_async=True)
    logits = masked(warpgroup_mma_wait(0, [next_logits]).to(gl.float32), place, first_block)
    release(keys, first_iteration)
    row_max = gl.zeros_like(scale)
    if RUNNING_MAXIMUM or IS_INT8 or scales.common is not None:
        row_max = gl.maximum(rounded_product(gl.max(logits, 1), scale), -LARGEST_FLOAT)
    p = _probabilities(logits, scale, row_max, RUNNING_MAXIMUM)
    sums, alpha = _partial_sums(p), gl.full_like(row_max, 1.0)

    for iteration in range(first_iteration, last_iteration):
        if IS_INT8:
            block = block_at(iteration + 1 - first_iteration, place, work, _KEYS)
            scale = query_scales * gl.load(key_scales + block)
        key, value = take(keys, iteration + 1).permute((1, 0)), take(values, iteration)
        rounded = gl.convert_layout(p.to(gl.bfloat16), p_layout)
        if RUNNING_MAXIMUM:
            out *= by_row(alpha, out)
        next_logits = warpgroup_mma(query, key, zeros, use_acc=False, is_async=True)
        next_out = warpgroup_mma(rounded, value, out, is_async=True)
        logits = warpgroup_mma_wait(1, [next_logits]).to(gl.float32)
        if RUNNING_MAXIMUM:
            new_max = gl.maximum(row_max, rounded_product(gl.max(logits, 1), scale))
            alpha, row_max = gl.exp2(row_max - new_max), new_max
            sums *= by_row(alpha, sums)
        p = _probabilities(logits, scale, row_max, RUNNING_MAXIMUM)
        sums += _partial_sums(p)
        take(
            values, iteration
        )  # its branch keeps ptxas from moving the wait above the exponentials
        out = warpgroup_mma_wait(0, [next_out])
        release(keys, iteration + 1)
        release(values, iteration)

    release(queries, query_turn)
    if RUNNING_MAXIMUM:
        out *= by_row(alpha, out)
    rounded = gl.convert_layout(p.to(gl.bfloat16), p_layout)
    out = warpgroup_mma_wait(
        0, [warpgroup_mma(rounded, take(values, last_iteration), out, is_async=True)]
    )
    release(values, last_iteration)
    totals = gl.convert_layout(gl.sum(sums, 1), gl.SliceLayout(1, out_layout))
    log_sums = gl.convert_layout(row_max, totals.type.layout) + gl.log2(totals)
    store_rows(out * (1 / totals)[:, None], log_sums, output, place, work)
    return out, totals


@gluon.jit
def _probabilities(
    logits: gl.tensor, scale: gl.tensor, row_max: gl.tensor, IS_FINAL: gl.constexpr
) -> gl.tensor:
    scaled = rounded_product(logits, scale[:, None]) if IS_FINAL else logits * scale[:, None]
    return gl.exp2(scaled - row_max[:, None])


@gluon.jit
def _partial_sums(p: gl.tensor) -> gl.tensor:
    """Four for each row, since four threads hold it. They are added up only at the end."""
    by_thread = p.reshape([ROWS, _KEYS // 8, 4, 2]).permute([0, 2, 1, 3])
    return gl.sum(by_thread.reshape([ROWS, 4, _KEYS // 4]), 2)
