"""The norm of queries and keys, and their rotary embedding, in place."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from .launching import launch
from .tiles import Pointer, load_float, packed, parameters_of, require_shape

Norm = Any
"""A LayerNorm, or an RMSNorm of torch or diffusers, that has a weight."""

_WARPS = 4
# With one 16-byte load for each thread, all tensors get one layout and none is shuffled.
_TILE_ELEMENTS = _WARPS * 32 * 8


class RotaryInHalves(NamedTuple):
    """Of a head's first `turned` features, each of the first half pairs with one of the second.

    The table has a place for the other pairs too, after these, with an angle of zero.
    """

    table: Tensor
    turned: int
    head_dim: int


Rotary = Tensor | RotaryInHalves
"""A table alone pairs neighbouring features."""


def rotary_table(model_dtype: torch.dtype, angles: Tensor, sin: Tensor | None = None) -> Tensor:
    """A cosine and a sine for each pair of features. For bfloat16, float16 is fine enough.

    From complex numbers, or from diffusers' cosines and sines, which repeat each angle.
    """
    if sin is None:
        pairs = torch.view_as_real(angles)
    else:
        pairs = torch.stack([angles[..., ::2], sin[..., ::2]], dim=-1)
    return pairs.flatten(-2).to(torch.half if model_dtype == torch.bfloat16 else torch.float)


def qk_norm_rope_(
    x: Tensor,
    norm: Norm | None,
    second_norm: Norm | None = None,
    *,
    rotary: Rotary | None = None,
    factor: float = 1.0,
) -> None:
    """`x` is a matrix of heads, and may be some columns of a wider one.

    A second norm of the same kind takes the second half of the heads, and `factor` multiplies those
    of the first. A norm may span several heads. `rotary` has a row for each token, or each row.
    """
    table, turned, span = rotary if isinstance(rotary, RotaryInHalves) else (rotary, 0, 0)
    if turned and isinstance(norm, nn.LayerNorm):
        raise ValueError("a rotary embedding in halves takes no LayerNorm")
    (rows, width), (weight, *_) = x.shape, (parameters := parameters_of(norm))
    size = len(weight) if weight is not None else width if table is None else table.shape[1]
    parts = 1 if second_norm is None else 2
    heads = width // size // parts
    require_shape("x", x, rows, parts * heads * size)
    batch, head_dim = (1, size) if table is None else (rows_a_token(x, table), table.shape[1])
    if size % head_dim or (turned and (head_dim % span or turned > span)):
        raise ValueError(f"a rotary embedding of {head_dim} does not fit a norm of {size}")

    padded_size = triton.next_power_of_2(size)
    slots = max(1, _TILE_ELEMENTS * (2 if turned else 1) // padded_size)
    tile_heads = min(triton.next_power_of_2(heads), slots)
    launch(
        _normalise_heads,
        (triton.cdiv(rows, slots // tile_heads), parts),
        x,
        *x.stride(),
        *parameters,
        *parameters_of(second_norm or norm),
        packed(table),
        factor,
        rows,
        batch,
        CENTRED=isinstance(norm, nn.LayerNorm),
        HEADS=heads,
        SLOTS=slots,
        TILE_HEADS=tile_heads,
        HEAD_DIM=head_dim,
        SIZE=size,
        PADDED_SIZE=padded_size,
        TURNED=turned,
        SPAN=span,
        num_warps=_WARPS,
    )


def rows_a_token(x: Tensor, rotary: Tensor) -> int:
    if len(x) % max(1, len(rotary)) or len(x) > 0 == len(rotary):
        raise ValueError(f"the rotary embedding has {len(rotary)} positions for {len(x)} rows")
    return len(x) // max(1, len(rotary))


@triton.jit(do_not_specialize=["rows", "batch"])
def _normalise_heads(
    x: Pointer,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    weight: Pointer,
    bias: Pointer,
    eps: tl.tensor,
    second_weight: Pointer,
    second_bias: Pointer,
    second_eps: tl.tensor,
    rotary: Pointer,
    factor: tl.tensor,
    rows: tl.tensor,
    batch: tl.tensor,
    CENTRED: tl.constexpr,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    TURNED: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """A program takes one norm's heads in one row, and loads what they share only once."""
    slot, place = tl.arange(0, SLOTS)[:, None], tl.arange(0, PADDED_SIZE)[None, :]
    row, part, head = tl.program_id(0), tl.program_id(1), slot % TILE_HEADS
    is_row = slot < SLOTS
    if SLOTS > TILE_HEADS:  # rows with few heads share a tile
        row = row * (SLOTS // TILE_HEADS) + slot // TILE_HEADS
        is_row = row < rows
    if TURNED:  # each feature is loaded next to its partner, which lies `gap` further on
        pair = tl.arange(0, PADDED_SIZE // 2)[None, :]
        own, in_head = pair % (SPAN // 2), is_row & (pair < SIZE // 2)
        feature = pair // (SPAN // 2) * SPAN + own + tl.where(own < TURNED // 2, 0, TURNED // 2)
        gap = tl.where(own < TURNED // 2, TURNED // 2, (SPAN - TURNED) // 2)
    else:
        feature, gap, in_head = place, None, is_row & (place < SIZE)
    feature = tl.broadcast(feature, slot)[0]
    x += row.to(tl.int64) * row_stride + ((part * HEADS + head) * SIZE + feature) * column_stride
    if part == 1:
        factor = 1.0
        if weight is not None:
            weight, eps = second_weight, second_eps
        if bias is not None:
            bias = second_bias
    gains = factor if weight is None else _load(weight + feature, gap, 1, in_head) * factor
    if bias is not None:
        shifts = _load(bias + feature, gap, 1, in_head) * factor
    if rotary is not None:
        rotary += (row // batch).to(tl.int64) * HEAD_DIM + tl.broadcast(place, slot)[0] % HEAD_DIM
        angles = load_float(rotary, is_row & (place < SIZE))
        cos, sin = tl.split(angles.reshape(SLOTS, PADDED_SIZE // 2, 2))

    for first in tl.static_range(0, HEADS, TILE_HEADS):
        heads, inside = x + first * SIZE * column_stride, in_head & (first + head < HEADS)
        tile = _load(heads, gap, column_stride, inside)
        if CENTRED:
            tile = tl.where(inside, tile - tl.sum(tile, axis=1, keep_dims=True) / SIZE, 0.0)
        if eps is not None:
            tile *= tl.rsqrt(tl.sum(tile * tile, axis=1, keep_dims=True) / SIZE + eps)
        tile *= gains
        if bias is not None:
            tile += shifts
        if rotary is not None:
            even, odd = tl.split(tl.reshape(tile, SLOTS, PADDED_SIZE // 2, 2))
            even, odd = even * cos - odd * sin, odd * cos + even * sin
            tile = tl.join(even, odd).reshape(tile.shape)
        if TURNED:
            tl.store(heads, even, inside)
            tl.store(heads + gap * column_stride, odd, inside)
        else:
            tl.store(heads, tile, inside)


@triton.jit
def _load(features: Pointer, gap: tl.tensor, stride: tl.tensor, inside: tl.tensor) -> tl.tensor:
    tile = load_float(features, inside)
    if gap is not None:
        pairs = tl.join(tile, load_float(features + gap * stride, inside))
        tile = pairs.reshape(pairs.shape[0], 2 * pairs.shape[1])
    return tile
