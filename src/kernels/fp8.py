"""Activation, concatenation and the cast to fp8, with a scale for each row."""

import math

import triton
import triton.language as tl
from torch import Tensor

from .launching import launch
from .linear_8bit import FP8, LARGEST, SMALLEST_SCALE, Quantised
from .tiles import Pointer, load_float, own_rows, require_shape, row_tiling, strided

_LARGEST = tl.constexpr(LARGEST[FP8])
_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)
# GELU is x (1 + tanh(u)) / 2, which is x / (1 + exp(-2u)). These give -2u as a power of two.
_GELU_LINEAR = tl.constexpr(-2 * math.sqrt(2 / math.pi) / math.log(2))
_GELU_CUBIC = tl.constexpr(0.044715 * _GELU_LINEAR.value)


def quantise(x: Tensor, *, gelu: bool = False, front: Tensor | None = None) -> Quantised:
    """The columns of `front`, then those of `x` or of its GELU (the tanh form)."""
    rows, width = x.shape
    front_width = 0 if front is None else front.shape[1]
    require_shape("front", front, rows, front_width)
    out = Quantised.empty(rows, front_width + width, x.device)
    grid, tiling = row_tiling(rows, max(width, front_width))
    launch(
        _quantise,
        grid,
        *strided(x),
        *strided(front),
        *out,
        rows,
        GELU=gelu,
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(width),
        FRONT_WIDTH=front_width,
        PADDED_FRONT_WIDTH=triton.next_power_of_2(front_width),
        **tiling,
    )
    return out


@triton.jit
def scales_of(tile: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.max(tl.abs(tile), axis=1, keep_dims=True) / _LARGEST, _SMALLEST_SCALE)


@triton.jit(do_not_specialize=["rows"])
def _quantise(
    x: Pointer,
    x_stride: tl.tensor,
    front: Pointer,
    front_stride: tl.tensor,
    out: Pointer,
    out_scales: Pointer,
    rows: tl.tensor,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    FRONT_WIDTH: tl.constexpr,
    PADDED_FRONT_WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    row = own_rows(TILE_ROWS)[:, None]
    column = tl.arange(0, PADDED_WIDTH)[None, :]
    inside = (row < rows) & (column < WIDTH)
    out += row * (FRONT_WIDTH + WIDTH)

    tile = load_float(x + row * x_stride + column, inside)
    if GELU:  # the `where` lets the compiler drop the work on the padding
        exponent = tile * (_GELU_LINEAR + _GELU_CUBIC * tile * tile)
        tile = tl.where(column < WIDTH, tile / (1 + tl.exp2(exponent)), 0.0)
    scales = scales_of(tile)
    if front is not None:
        front_column = tl.arange(0, PADDED_FRONT_WIDTH)[None, :]
        in_front = (row < rows) & (front_column < FRONT_WIDTH)
        front_tile = load_float(front + row * front_stride + front_column, in_front)
        scales = tl.maximum(scales, scales_of(front_tile))
        tl.store(out + front_column, front_tile * (1 / scales), in_front)
    tl.store(out + FRONT_WIDTH + column, tile * (1 / scales), inside)
    tl.store(out_scales + row, scales, row < rows)
