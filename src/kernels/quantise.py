"""Activation, concatenation and the cast to 8 bits, with a scale for each row."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import launch
from .linear_8bit import FP8, LARGEST, SMALLEST_SCALE, Quantised
from .tiles import Pointer, load_float, own_rows, require_shape, row_tiling, strided, times

_LARGEST = tl.constexpr(LARGEST[FP8])
_LARGEST_INT8 = tl.constexpr(LARGEST[torch.int8])
_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)
# GELU is x (1 + tanh(u)) / 2, which is x / (1 + exp(-2u)). These give -2u as a power of two.
_GELU_LINEAR = tl.constexpr(-2 * math.sqrt(2 / math.pi) / math.log(2))
_GELU_CUBIC = tl.constexpr(0.044715 * _GELU_LINEAR.value)
_ROUNDER = tl.constexpr(1.5 * 2**23)
"""Added to a small float32, it leaves the nearest integer in the low bits."""
_BITS_OF_ROUNDER = tl.constexpr(0x4B400000)
_GROUPS_A_TILE = 64
_TILES_A_PROGRAM = tl.constexpr(6)


def quantise_fp8(x: Tensor, *, gelu: bool = False, concat_input: Tensor | None = None) -> Quantised:
    """The columns of `concat_input`, then those of `x` or of its GELU (the tanh form)."""
    rows, width = x.shape
    concat_width = 0 if concat_input is None else concat_input.shape[1]
    require_shape("concat_input", concat_input, rows, concat_width)
    out = Quantised.empty(rows, concat_width + width, x.device)
    grid, tiling = row_tiling(rows, max(width, concat_width))
    launch(
        _quantise_fp8,
        grid,
        *strided(x),
        *strided(concat_input),
        *out,
        rows,
        GELU=gelu,
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(width),
        CONCAT_WIDTH=concat_width,
        PADDED_CONCAT_WIDTH=triton.next_power_of_2(concat_width),
        **tiling,
    )
    return out


def quantise_int8(x: Tensor, rotation: Tensor, concat_input: Tensor | None = None) -> Quantised:
    """The columns of `concat_input`, then those of `x`, each `rotated`."""
    rows, group = len(x), len(rotation)
    concat_width = 0 if concat_input is None else concat_input.shape[1]
    require_shape("concat_input", concat_input, rows, concat_width // group * group)
    require_shape("x", x, rows, x.shape[1] // group * group)
    width = concat_width + x.shape[1]
    groups = triton.next_power_of_2(width // group)
    tile_rows, is_narrow = max(1, _GROUPS_A_TILE // groups), groups <= 2 * _GROUPS_A_TILE
    out = Quantised.empty(rows, width, x.device, torch.int8)
    launch(
        _quantise_int8,
        (triton.cdiv(rows, tile_rows * _TILES_A_PROGRAM.value),),
        *strided(x),
        *strided(concat_input),
        rotation.to(x.dtype).contiguous(),
        *out,
        rows,
        WIDTH=width,
        CONCAT_WIDTH=concat_width,
        GROUP=group,
        GROUPS=groups,
        TILE_ROWS=tile_rows,
        # Two tiles of the widest rows would not fit the 99 KB of shared memory of a small card.
        STAGES=2 if is_narrow else 1,
        num_warps=4 if is_narrow else 8,
    )
    return out


def reserve_fp8(
    x: Quantised,
    gain: Tensor,
    shift: Tensor,
    width: int,
    concat_input: Tensor | None,
    row_shifts: Tensor | None = None,
) -> Quantised:
    """`concat_input`, then room for `width` columns of at most `gain * norm(row of x)` and shifts.

    A matmul can cast its output only if it knows the scale beforehand. fp8 is a floating format,
    so this bound costs no precision while it is within 2**14 of a row's typical value.
    """
    rows, inputs = x.values.shape
    concat_width = 0 if concat_input is None else concat_input.shape[1]
    require_shape("concat_input", concat_input, rows, concat_width)
    out = Quantised.empty(rows, concat_width + width, x.values.device)
    grid, tiling = row_tiling(rows, max(inputs, concat_width))
    launch(
        _reserve_fp8,
        grid,
        *x,
        gain,
        shift,
        row_shifts,
        *strided(concat_input),
        *out,
        rows,
        INPUTS=inputs,
        PADDED_INPUTS=triton.next_power_of_2(inputs),
        WIDTH=concat_width + width,
        CONCAT_WIDTH=concat_width,
        PADDED_CONCAT_WIDTH=triton.next_power_of_2(concat_width),
        **tiling,
    )
    return out


@triton.jit
def peak_of(tile: tl.tensor, axis: tl.constexpr = None) -> tl.tensor:
    """The largest magnitude. By their bits, since a maximum of floats would drop a NaN."""
    return tl.max(tl.abs(tile).to(tl.int32, bitcast=True), axis).to(tl.float32, bitcast=True)


@triton.jit
def scale_for(peak: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    return tl.maximum(peak / LARGEST, _SMALLEST_SCALE, tl.PropagateNan.ALL)


@triton.jit
def scales_of(tile: tl.tensor) -> tl.tensor:
    """For fp8, whose values keep a NaN themselves."""
    return scale_for(tl.max(tl.abs(tile), axis=1, keep_dims=True), _LARGEST)


@triton.jit
def narrowed(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.int8:
        tile = (tile + _ROUNDER).to(tl.int32, bitcast=True)
    return tile.to(dtype)


@triton.jit
def widened(tile: tl.tensor) -> tl.tensor:
    """To float32. The GPU's own conversion of integers is slower than reading them."""
    if tile.dtype == tl.int8:
        tile = (tile.to(tl.int32) + _BITS_OF_ROUNDER).to(tl.float32, bitcast=True) - _ROUNDER
    return tile.to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def _quantise_fp8(
    x: Pointer,
    x_stride: tl.tensor,
    concat_input: Pointer,
    concat_stride: tl.tensor,
    out: Pointer,
    out_scales: Pointer,
    rows: tl.tensor,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    CONCAT_WIDTH: tl.constexpr,
    PADDED_CONCAT_WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    row = own_rows(TILE_ROWS)[:, None]
    column = tl.arange(0, PADDED_WIDTH)[None, :]
    inside = (row < rows) & (column < WIDTH)
    out += row * (CONCAT_WIDTH + WIDTH)

    tile = load_float(x + row * x_stride + column, inside)
    if GELU:  # the `where` lets the compiler drop the work on the padding
        exponent = tile * (_GELU_LINEAR + _GELU_CUBIC * tile * tile)
        tile = tl.where(column < WIDTH, tile / (1 + tl.exp2(exponent)), 0.0)
    scales = scales_of(tile)
    if concat_input is not None:
        concat_column = tl.arange(0, PADDED_CONCAT_WIDTH)[None, :]
        in_concat = (row < rows) & (concat_column < CONCAT_WIDTH)
        concat_tile = load_float(concat_input + row * concat_stride + concat_column, in_concat)
        scales = tl.maximum(scales, scales_of(concat_tile))
        tl.store(out + concat_column, concat_tile * (1 / scales), in_concat)
    tl.store(out + CONCAT_WIDTH + column, tile * (1 / scales), inside)
    tl.store(out_scales + row, scales, row < rows)


@triton.jit(do_not_specialize=["rows"])
def _quantise_int8(
    x: Pointer,
    x_stride: tl.tensor,
    concat_input: Pointer,
    concat_stride: tl.tensor,
    rotation: Pointer,
    out: Pointer,
    out_scales: Pointer,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    CONCAT_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A line of its tile is one group of one row, so that the tensor cores rotate them all."""
    column, line = tl.arange(0, GROUP)[None, :], tl.arange(0, TILE_ROWS * GROUPS)
    matrix = tl.load(rotation + tl.arange(0, GROUP)[:, None] * GROUP + column)
    start, first_tile = line % GROUPS * GROUP, tl.program_id(0).to(tl.int64) * _TILES_A_PROGRAM
    for count in tl.range(_TILES_A_PROGRAM, num_stages=STAGES):
        row = (first_tile + count) * TILE_ROWS + line // GROUPS
        inside = (row < rows) & (start < WIDTH)
        source = x + row * x_stride + start - CONCAT_WIDTH
        if concat_input is not None:
            source = tl.where(
                start < CONCAT_WIDTH, concat_input + row * concat_stride + start, source
            )
        tile = times(tl.load(source[:, None] + column, inside[:, None], other=0.0), matrix)
        peaks = peak_of(peak_of(tile, 1).reshape(TILE_ROWS, GROUPS), 1)[:, None]
        peaks = peaks.broadcast_to(TILE_ROWS, GROUPS).reshape(TILE_ROWS * GROUPS)
        scales = scale_for(peaks, _LARGEST_INT8)
        tl.store(out_scales + row, scales, inside & (start == 0))
        tile = narrowed(tile * (1 / scales)[:, None], tl.int8)
        tl.store((out + row * WIDTH + start)[:, None] + column, tile, inside[:, None])


@triton.jit(do_not_specialize=["rows"])
def _reserve_fp8(
    x: Pointer,
    x_scales: Pointer,
    gain: Pointer,
    shift: Pointer,
    row_shifts: Pointer,
    concat_input: Pointer,
    concat_stride: tl.tensor,
    out: Pointer,
    out_scales: Pointer,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    PADDED_INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    CONCAT_WIDTH: tl.constexpr,
    PADDED_CONCAT_WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    row, column = own_rows(TILE_ROWS)[:, None], tl.arange(0, PADDED_INPUTS)[None, :]
    tile = load_float(x + row * INPUTS + column, (row < rows) & (column < INPUTS))
    norms = tl.sqrt(tl.sum(tile * tile, 1, keep_dims=True)) * tl.load(x_scales + row, row < rows)
    peaks = norms * tl.load(gain) + tl.load(shift).to(tl.float32)
    if row_shifts is not None:
        peaks += tl.load(row_shifts + row, row < rows)
    scales = scale_for(peaks, _LARGEST)
    if concat_input is not None:
        column = tl.arange(0, PADDED_CONCAT_WIDTH)[None, :]
        inside = (row < rows) & (column < CONCAT_WIDTH)
        tile = load_float(concat_input + row * concat_stride + column, inside)
        scales = tl.maximum(scales, scales_of(tile))
        tl.store(out + row * WIDTH + column, tile * (1 / scales), inside)
    tl.store(out_scales + row, scales, row < rows)
