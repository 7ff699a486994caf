"""What the attention kernels share: who takes which queries, and how keys and values reach them.

A program takes tiles of queries one after another, and each of its warpgroups takes `ROWS` of a
tile. The keys come in blocks, last first, so that only the first block to come needs a mask. A tile
takes all blocks, or those that a table lists for it.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..sparsity import ROWS, Sparsity, tile_rows
from ..tiles import Heads
from .epilogues import sector_layout
from .pipeline import Ring, fill, ring_for

LARGEST_FLOAT = gl.constexpr(3.4028234663852886e38)


class Rings(NamedTuple):
    query: Ring
    """It has one slot for each warpgroup."""
    key: Ring
    value: Ring


class Sources(NamedTuple):
    query: tma.tensor_descriptor
    key: tma.tensor_descriptor
    value: tma.tensor_descriptor


class Work(NamedTuple):
    heads: gl.tensor
    group: gl.tensor
    """How many heads of queries share one of keys and values."""
    queries: gl.tensor
    keys: gl.tensor
    tiles: gl.tensor
    key_counts: gl.tensor
    """For each sample, how many of the first keys count. It is read only if `is_masked`."""
    is_masked: gl.tensor
    sparsity: Sparsity | None


class Place(NamedTuple):
    batch: gl.tensor
    head: gl.tensor
    first_query: gl.tensor
    keys: gl.tensor
    blocks: gl.tensor
    """How many it takes."""
    tile: gl.tensor


class Progress(NamedTuple):
    """What a program has been through."""

    tiles: gl.tensor
    blocks: gl.tensor


UNSPECIALISED = [name for name in Work._fields if name not in ("key_counts", "sparsity")]
"""The arguments on whose values a kernel is not specialised, so that it compiles once."""


def work_for(
    query: Tensor, key: Tensor, key_counts: Tensor | None, sparsity: Sparsity | None
) -> Work:
    batch, heads, queries, head_dim = query.shape
    tiles = batch * heads * -(-queries // tile_rows(query.dtype, head_dim))
    counts = query.new_empty(batch, dtype=torch.int32) if key_counts is None else key_counts
    key_heads, keys = key.shape[1:3]
    is_masked = int(key_counts is not None)
    return Work(heads, heads // key_heads, queries, keys, tiles, counts, is_masked, sparsity)


@gluon.jit
def rings_for(sources: Sources, GROUPS: gl.constexpr, STAGES: gl.constexpr) -> Rings:
    query, key, value = sources
    return Rings(
        ring_for(query, GROUPS, 1), ring_for(key, STAGES, GROUPS), ring_for(value, STAGES, GROUPS)
    )


@gluon.jit
def place_of(tile: gl.tensor, rings: Rings, work: Work, GROUP: gl.constexpr) -> Place:
    TILE_ROWS: gl.constexpr = rings.query.buffers.shape[0] * ROWS
    heads, per_head = work.heads, gl.cdiv(work.queries, TILE_ROWS)
    first_query = tile % per_head * TILE_ROWS + GROUP * ROWS
    batch = tile // per_head // heads
    keys = gl.load(work.key_counts + batch, work.is_masked != 0, other=work.keys)
    keys = gl.maximum(keys, 1)  # with none, the first is a zero, and so the output is, as torch's
    if work.sparsity is None:
        blocks = gl.cdiv(keys, rings.key.buffers.shape[3])
    else:
        blocks = gl.load(work.sparsity.chosen.counts + tile)
    return Place(batch, tile // per_head % heads, first_query, keys, blocks, tile)


@gluon.jit
def block_at(count: gl.tensor, place: Place, work: Work, KEYS: gl.constexpr) -> gl.tensor:
    """The number of the block that comes after `count` others."""
    block = place.blocks - 1 - count
    if work.sparsity is not None:
        row = place.tile.to(gl.int64) * gl.cdiv(work.keys, KEYS)
        block = gl.load(work.sparsity.chosen.tokens + row + block)
    return block


@gluon.jit
def past_tile(done: Progress, place: Place) -> Progress:
    return Progress(done.tiles + 1, done.blocks + place.blocks)


@gluon.jit
def load_tile(
    rings: Rings, work: Work, sources: Sources, tile: gl.tensor, done: Progress
) -> Progress:
    GROUPS: gl.constexpr = rings.query.buffers.shape[0]
    query, key, value = sources
    place = place_of(tile, rings, work, 0)
    batch, head, row = place[:3]
    for group in gl.static_range(GROUPS):
        fill(rings.query, GROUPS * done.tiles + group, query, (batch, head, row + group * ROWS, 0))
    head //= work.group
    for count in range(place.blocks):
        iteration, block = (
            done.blocks + count,
            block_at(count, place, work, key.block_type.shape[2]),
        )
        fill(rings.key, iteration, key, (batch, head, block * key.block_type.shape[2], 0))
        fill(rings.value, iteration, value, (batch, head, block * value.block_type.shape[2], 0))
    after: Progress = past_tile(done, place)
    return after


@gluon.jit
def load_query_scales(
    scales: gl.tensor, place: Place, work: Work, layout: gl.constexpr
) -> gl.tensor:
    rows = place.first_query + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    return gl.load(
        _of_head(scales, place, work, work.queries) + rows, rows < work.queries, other=1.0
    )


@gluon.jit
def block_scales(scales: gl.tensor, place: Place, work: Work, KEYS: gl.constexpr) -> gl.tensor:
    """Where those of this head begin."""
    head = (place.batch * work.heads + place.head) // work.group
    return scales + head.to(gl.int64) * gl.cdiv(work.keys, KEYS)


@gluon.jit
def _of_head(pointer: gl.tensor, place: Place, work: Work, length: gl.tensor) -> gl.tensor:
    return pointer + (place.batch * work.heads + place.head).to(gl.int64) * length


@gluon.jit
def masked(logits: gl.tensor, place: Place, block: gl.tensor) -> gl.tensor:
    KEYS: gl.constexpr = logits.shape[1]
    is_key = gl.arange(0, KEYS, gl.SliceLayout(0, logits.type.layout)) < place.keys - block * KEYS
    return gl.where(is_key[None, :], logits, -float("inf")).to(logits.dtype)


@gluon.jit
def rounded_product(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Never part of a fused multiply-add, in which a huge logit less itself would not be zero."""
    return gl.inline_asm_elementwise(
        "mul.rn.f32 $0, $1, $2;", "=r,r,r", [a, b], gl.float32, True, 1
    )


@gluon.jit
def store_rows(
    out: gl.tensor, log_sums: gl.tensor, output: Heads, place: Place, work: Work
) -> None:
    out = gl.convert_layout(out.to(gl.bfloat16), sector_layout(out.shape[1]))
    pointer, batch_stride, head_stride, token_stride = output
    batch, head, first_query = place[:3]
    rows = first_query + gl.arange(0, ROWS, gl.SliceLayout(1, out.type.layout))
    columns = gl.arange(0, out.shape[1], gl.SliceLayout(0, out.type.layout))
    pointer += batch.to(gl.int64) * batch_stride + head.to(gl.int64) * head_stride
    pointer += rows.to(gl.int64)[:, None] * token_stride + columns[None, :]
    gl.store(pointer, out, (rows < work.queries)[:, None])
    if work.sparsity is not None:
        own = first_query + gl.arange(0, ROWS, log_sums.type.layout)
        of_head = _of_head(work.sparsity.log_sums, place, work, work.queries)
        gl.store(of_head + own, log_sums, own < work.queries)
