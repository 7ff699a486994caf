"""What the attention kernels share: who takes which queries, and how keys and values reach them.

A program takes tiles of queries one after another, and each of its warpgroups takes `ROWS` of a
tile. The keys come in blocks, last first, so that only the first block to come needs a mask.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..tiles import Heads
from .pipeline import Ring, fill, ring_for

ROWS = gl.constexpr(64)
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
    queries: gl.tensor
    keys: gl.tensor
    tiles: gl.tensor
    key_counts: gl.tensor
    """For each sample, how many of the first keys count. It is read only if `is_masked`."""
    is_masked: gl.tensor


class Place(NamedTuple):
    batch: gl.tensor
    head: gl.tensor
    first_query: gl.tensor
    keys: gl.tensor


class Progress(NamedTuple):
    """What a program has been through."""

    tiles: gl.tensor
    blocks: gl.tensor


UNSPECIALISED = [name for name in Work._fields if name != "key_counts"]
"""The arguments on whose values a kernel is not specialised, so that it compiles once."""


def work_for(query: Tensor, key: Tensor, groups: int, key_counts: Tensor | None) -> Work:
    batch, heads, queries, _ = query.shape
    tiles = batch * heads * -(-queries // (groups * ROWS.value))
    counts = query.new_empty(batch, dtype=torch.int32) if key_counts is None else key_counts
    return Work(heads, queries, key.shape[2], tiles, counts, int(key_counts is not None))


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
    # With none, the first is a zero, and so the output is, as torch's would be.
    return Place(batch, tile // per_head % heads, first_query, gl.maximum(keys, 1))


@gluon.jit
def past_tile(done: Progress, place: Place, KEYS: gl.constexpr) -> Progress:
    return Progress(done.tiles + 1, done.blocks + gl.cdiv(place.keys, KEYS))


@gluon.jit
def load_tile(
    rings: Rings, work: Work, sources: Sources, tile: gl.tensor, done: Progress
) -> Progress:
    GROUPS: gl.constexpr = rings.query.buffers.shape[0]
    query, key, value = sources
    batch, head, row, keys = place_of(tile, rings, work, 0)
    for group in gl.static_range(GROUPS):
        fill(rings.query, GROUPS * done.tiles + group, query, (batch, head, row + group * ROWS, 0))
    blocks = gl.cdiv(keys, key.block_type.shape[2])
    for count in range(blocks):
        iteration, block = done.blocks + count, blocks - 1 - count
        fill(rings.key, iteration, key, (batch, head, block * key.block_type.shape[2], 0))
        fill(rings.value, iteration, value, (batch, head, block * value.block_type.shape[2], 0))
    return Progress(done.tiles + 1, done.blocks + blocks)


@gluon.jit
def load_query_scales(
    scales: gl.tensor, place: Place, work: Work, layout: gl.constexpr
) -> gl.tensor:
    batch, head, first_query, _ = place
    rows = first_query + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    scales += (batch * work.heads + head).to(gl.int64) * work.queries
    return gl.load(scales + rows, rows < work.queries, other=1.0)


@gluon.jit
def last_block_of(scales: gl.tensor, place: Place, work: Work, KEYS: gl.constexpr) -> gl.tensor:
    """Where its scale is, among those of all heads."""
    first = (place.batch * work.heads + place.head) * gl.cdiv(work.keys, KEYS)
    return scales + first + gl.cdiv(place.keys, KEYS) - 1


@gluon.jit
def masked(logits: gl.tensor, place: Place) -> gl.tensor:
    """Those of the last block of keys."""
    KEYS: gl.constexpr = logits.shape[1]
    is_key = gl.arange(0, KEYS, gl.SliceLayout(0, logits.type.layout)) <= (place.keys - 1) % KEYS
    return gl.where(is_key[None, :], logits, -float("inf")).to(logits.dtype)


@gluon.jit
def rounded_product(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Never part of a fused multiply-add, in which a huge logit less itself would not be zero."""
    return gl.inline_asm_elementwise(
        "mul.rn.f32 $0, $1, $2;", "=r,r,r", [a, b], gl.float32, True, 1
    )


@gluon.jit
def by_row(vector: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(vector, gl.SliceLayout(1, like.type.layout))[:, None]


@gluon.constexpr_function
def _sector_layout(columns: int) -> gl.DistributedLinearLayout:
    """A product's, after one swap between neighbours, so that stores fill whole 32-byte sectors."""
    further = [[0, step] for step in (16, 32, 64) if step < columns]
    threads = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    registers, warps = [[0, 1], [0, 2], [8, 0], *further], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, threads, warps, [], [64, columns])


@gluon.jit
def store_rows(out: gl.tensor, output: Heads, place: Place, work: Work) -> None:
    out = gl.convert_layout(out.to(gl.bfloat16), _sector_layout(out.shape[1]))
    pointer, batch_stride, head_stride, token_stride = output
    batch, head, first_query, _ = place
    rows = first_query + gl.arange(0, ROWS, gl.SliceLayout(1, out.type.layout))
    columns = gl.arange(0, out.shape[1], gl.SliceLayout(0, out.type.layout))
    pointer += batch.to(gl.int64) * batch_stride + head.to(gl.int64) * head_stride
    pointer += rows.to(gl.int64)[:, None] * token_stride + columns[None, :]
    gl.store(pointer, out, (rows < work.queries)[:, None])
