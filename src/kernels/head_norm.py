"""The norm of queries and keys, and their rotary embedding, in place."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from .launching import launch
from .tiles import Pointer, load_float, packed, require_shape

Norm = nn.LayerNorm | nn.RMSNorm

_WARPS = 4
# With one 16-byte load for each thread, all tensors get one layout and none is shuffled.
_TILE_ELEMENTS = _WARPS * 32 * 8


def rotary_table(cos: Tensor, sin: Tensor, model_dtype: torch.dtype) -> Tensor:
    """From diffusers' tables, which repeat each angle for the pair of features that it turns.

    This one has a cosine and a sine for each pair. For bfloat16, float16 is fine enough.
    """
    table = torch.stack([cos[..., ::2], sin[..., ::2]], dim=-1).flatten(-2)
    return table.half() if model_dtype == torch.bfloat16 else table.float()


def normalise_heads_(
    x: Tensor,
    norm: Norm,
    second_norm: Norm | None = None,
    *,
    rotary: Tensor | None = None,
    factor: float = 1.0,
) -> None:
    """`x` is `[tokens, batch, heads * head size]`, and may be some columns of a wider matrix.

    A second norm of the same kind takes the second half of the heads. `factor` multiplies the
    heads of the first.
    """
    tokens, batch, width = x.shape
    size, parts = norm.normalized_shape[0], 1 if second_norm is None else 2
    heads = width // size // parts
    require_shape("x", x, tokens, batch, parts * heads * size)
    require_shape("the rotary embedding", rotary, tokens, size)

    matrix, padded_size = x.view(tokens * batch, width), triton.next_power_of_2(size)
    slots = max(1, _TILE_ELEMENTS // padded_size)
    tile_heads = min(triton.next_power_of_2(heads), slots)
    launch(
        _normalise_heads,
        (triton.cdiv(len(matrix), slots // tile_heads), parts),
        matrix,
        *matrix.stride(),
        *_parameters(norm),
        *_parameters(second_norm or norm),
        packed(rotary),
        factor,
        len(matrix),
        batch,
        CENTRED=isinstance(norm, nn.LayerNorm),
        HEADS=heads,
        SLOTS=slots,
        TILE_HEADS=tile_heads,
        SIZE=size,
        PADDED_SIZE=padded_size,
        num_warps=_WARPS,
    )


def _parameters(norm: Norm) -> tuple[Any, ...]:
    return packed(norm.weight), packed(getattr(norm, "bias", None)), norm.eps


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
        angles = load_float(rotary + row // batch * SIZE + feature, in_head)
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
