"""The norm of queries and keys, and their rotary embedding, in place."""

from typing import Any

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
    norm: Norm,
    second_norm: Norm | None = None,
    *,
    rotary: Tensor | None = None,
    factor: float = 1.0,
) -> None:
    """`x` is a matrix of heads, and may be some columns of a wider one.

    A second norm of the same kind takes the second half of the heads, and `factor` multiplies those
    of the first. A norm may span several heads. `rotary` has a row for each token, or each row.
    """
    (rows, width), size = x.shape, len(norm.weight)
    parts = 1 if second_norm is None else 2
    heads = width // size // parts
    require_shape("x", x, rows, parts * heads * size)
    batch, head_dim = (1, size) if rotary is None else (rows_a_token(x, rotary), rotary.shape[1])
    if size % head_dim:
        raise ValueError(f"a rotary embedding of {head_dim} does not fit a norm of {size}")

    padded_size = triton.next_power_of_2(size)
    slots = max(1, _TILE_ELEMENTS // padded_size)
    tile_heads = min(triton.next_power_of_2(heads), slots)
    launch(
        _normalise_heads,
        (triton.cdiv(rows, slots // tile_heads), parts),
        x,
        *x.stride(),
        *parameters_of(norm),
        *parameters_of(second_norm or norm),
        packed(rotary),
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
) -> None:
    """A program takes one norm's heads in one row, and loads what they share only once."""
    slot, feature = tl.broadcast(tl.arange(0, SLOTS)[:, None], tl.arange(0, PADDED_SIZE)[None, :])
    row, part, head = tl.program_id(0), tl.program_id(1), slot % TILE_HEADS
    in_head = feature < SIZE
    if SLOTS > TILE_HEADS:  # rows with few heads share a tile
        row = row * (SLOTS // TILE_HEADS) + slot // TILE_HEADS
        in_head &= row < rows
    x += row.to(tl.int64) * row_stride + ((part * HEADS + head) * SIZE + feature) * column_stride
    if part == 1:
        weight, eps, factor = second_weight, second_eps, 1.0
        if bias is not None:
            bias = second_bias
    gains = load_float(weight + feature, in_head) * factor
    if bias is not None:
        shifts = load_float(bias + feature, in_head) * factor
    if rotary is not None:
        angles = load_float(rotary + row // batch * HEAD_DIM + feature % HEAD_DIM, in_head)
        cos, sin = tl.split(angles.reshape(SLOTS, PADDED_SIZE // 2, 2))

    for first in tl.static_range(0, HEADS, TILE_HEADS):
        heads, inside = x + first * SIZE * column_stride, in_head & (first + head < HEADS)
        tile = load_float(heads, inside)
        if CENTRED:
            tile = tl.where(inside, tile - tl.sum(tile, axis=1, keep_dims=True) / SIZE, 0.0)
        tile *= tl.rsqrt(tl.sum(tile * tile, axis=1, keep_dims=True) / SIZE + eps) * gains
        if bias is not None:
            tile += shifts
        if rotary is not None:
            even, odd = tl.split(tl.reshape(tile, SLOTS, PADDED_SIZE // 2, 2))
            tile = tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(tile.shape)
        tl.store(heads, tile, inside)
