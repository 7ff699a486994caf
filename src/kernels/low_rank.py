"""What any number of LoRAs add to a matmul, as the two factors of one product.

The kernel reads the LoRAs where they lie, so a hot swap needs no copy and no new CUDA graph.
"""

import math
from collections.abc import Iterator, Sequence
from copy import copy
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import launch
from .linear_8bit import Quantised, input_rotation
from .tiles import Pointer, load_float, require_shape, strided, times

_TILE_ROWS = tl.constexpr(64)
_TILE_RANK = tl.constexpr(32)
_TILE_OUTPUTS = tl.constexpr(128)
_STEP_BYTES = 256
_LONGEST_SUM = 1536
"""The rows are too few to fill a GPU, so a longer sum is split. Each part gets its own columns."""
_MOST_COLUMNS_FROM_SPLITTING = 128
_ELEMENTS_A_LOAD = 8


class Lora(NamedTuple):
    """It adds `scale * (x @ down.T @ up.T + bias)` to the outputs from `first_output` on."""

    down: Tensor
    up: Tensor
    bias: Tensor | None
    scale: float | Tensor
    first_output: int = 0


class LowRank(NamedTuple):
    """Stands for the matrix `left @ right.T`."""

    left: Tensor
    right: Tensor

    def add_to_(self, out: Tensor) -> Tensor:
        return out.addmm_(self.left, self.right.t())

    def row_peaks(self) -> Tensor:
        """No value in a row is larger."""
        lengths: Tensor = torch.linalg.vector_norm(self.left, 1, dim=1, dtype=torch.float32)
        return lengths.mul_(torch.linalg.vector_norm(self.right, math.inf))


class _Column(NamedTuple):
    """One of the factors' columns. Offsets are in elements, from the first LoRA's `down`."""

    down: int = 0
    is_bias: int = 0
    up: int = 0
    up_stride: int = 0
    first_output: int = 0
    end_output: int = 0


_FIELDS = tl.constexpr(len(_Column._fields))
_DOWN, _IS_BIAS, _UP, _UP_STRIDE, _FIRST, _END = (
    tl.constexpr(_Column._fields.index(name))
    for name in ("down", "is_bias", "up", "up_stride", "first_output", "end_output")
)


class LoraTable:
    """Their weights must be contiguous, in one dtype and on one device."""

    def __init__(self, loras: Sequence[Lora], factor: Tensor) -> None:
        """`factor` is one float32 on that device, by which each call multiplies all scales."""
        self._loras, self._factor, self._anchor = loras, factor, loras[0].down
        columns = [column for lora in loras for column in self._columns_of(lora)]
        columns += [_Column()] * (-len(columns) % _TILE_RANK.value)
        self._table = torch.tensor(columns, device=factor.device)
        self._scales = factor.new_zeros(len(columns))
        self._alignment = math.gcd(_ELEMENTS_A_LOAD, *(column.down for column in columns))
        self.renew_scales()

    @property
    def tensor_scales(self) -> list[Tensor]:
        """After a write to one of these, call `renew_scales`."""
        return [lora.scale for lora in self._loras if isinstance(lora.scale, Tensor)]

    def renew_scales(self) -> None:
        """In place, since a CUDA graph may read them."""
        scales = []
        for lora in self._loras:
            scales += [float(lora.scale)] * (len(lora.down) + (lora.bias is not None))
        with torch.inference_mode():  # in which they may have been made
            self._scales[: len(scales)].copy_(torch.tensor(scales, device="cpu"))

    def for_any_matmul(self) -> Self:
        """One that checks no shapes, to compile with."""
        stand_in = copy(self)
        stand_in._loras = ()
        return stand_in

    def __call__(
        self,
        x: Tensor | Quantised,
        outputs: int,
        dtype: torch.dtype,
        concat_input: Tensor | None = None,
    ) -> LowRank:
        """For the input `cat([concat_input, x])`. One in int8 must be `rotated`."""
        values, scales = x if isinstance(x, Quantised) else (x, None)
        (rows, width), rank = values.shape, len(self._table)
        concat_width = 0 if concat_input is None else concat_input.shape[1]
        require_shape("concat_input", concat_input, rows, concat_width)
        for lora in self._loras:
            require_shape("a LoRA", lora.down, len(lora.down), concat_width + width)
        is_rotated = values.dtype == torch.int8
        rotation = input_rotation(values.device, dtype, width) if is_rotated else None
        most_parts = max(1, _MOST_COLUMNS_FROM_SPLITTING // rank)
        parts = min(triton.cdiv(concat_width + width, _LONGEST_SUM), most_parts)
        factors = LowRank(
            *(values.new_empty(n, parts * rank, dtype=dtype) for n in (rows, outputs))
        )
        tiles = triton.cdiv(rows, _TILE_ROWS.value) + triton.cdiv(outputs, _TILE_OUTPUTS.value)
        widest = max(dtype.itemsize, self._anchor.element_size())
        launch(
            _low_rank,
            (tiles, rank // _TILE_RANK.value, parts),
            *strided(values),
            scales,
            rotation,
            *strided(concat_input),
            self._anchor,
            self._table,
            self._scales,
            self._factor,
            *factors,
            rows,
            outputs,
            width,
            concat_width,
            STEP=_STEP_BYTES // widest if rotation is None else len(rotation),
            ALIGNMENT=self._alignment,
        )
        return factors

    def _columns_of(self, lora: Lora) -> Iterator[_Column]:
        def offset(tensor: Tensor) -> int:
            if tensor.dtype != self._anchor.dtype or not tensor.is_contiguous():
                raise ValueError("the LoRAs of a matmul must be contiguous, and in one dtype")
            return (tensor.data_ptr() - self._anchor.data_ptr()) // tensor.element_size()

        (rank, inputs), outputs = lora.down.shape, len(lora.up)
        require_shape("a LoRA's second matrix", lora.up, outputs, rank)
        require_shape("a LoRA's bias", lora.bias, outputs)
        down, up = offset(lora.down), offset(lora.up)
        first, end = lora.first_output, lora.first_output + outputs
        yield from (_Column(down + i * inputs, 0, up + i, rank, first, end) for i in range(rank))
        if lora.bias is not None:
            yield _Column(0, 1, offset(lora.bias), 1, first, end)


@triton.jit(do_not_specialize=["rows", "outputs"])
def _low_rank(
    x: Pointer,
    x_stride: tl.tensor,
    x_scales: Pointer,
    rotation: Pointer,
    concat_input: Pointer,
    concat_stride: tl.tensor,
    loras: Pointer,
    table: Pointer,
    scales: Pointer,
    factor: Pointer,
    left: Pointer,
    right: Pointer,
    rows: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    concat_width: tl.tensor,
    STEP: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    """The first programs compute `left`, and the others gather `right`."""
    column = tl.program_id(1) * _TILE_RANK + tl.arange(0, _TILE_RANK)
    entry, row_tiles = table + column * _FIELDS, tl.cdiv(rows, _TILE_ROWS)
    rank, part = tl.num_programs(1) * _TILE_RANK, tl.program_id(2)
    place, places = part * rank + column[None, :], tl.num_programs(2) * rank
    if tl.program_id(0) < row_tiles:
        row = tl.program_id(0).to(tl.int64) * _TILE_ROWS + tl.arange(0, _TILE_ROWS)[:, None]
        down = loras + tl.multiple_of(tl.load(entry + _DOWN), ALIGNMENT)[None, :]
        dtype: tl.constexpr = left.dtype.element_ty
        total = _product(
            x + row * x_stride, row < rows, down + concat_width, width, rotation, dtype, STEP
        )
        if x_scales is not None:
            total *= load_float(x_scales + row, row < rows)
        if concat_input is not None:
            start = concat_input + row * concat_stride
            total += _product(start, row < rows, down, concat_width, None, dtype, STEP)
        total = tl.where(tl.load(entry + _IS_BIAS)[None, :] != 0, (part == 0).to(tl.float32), total)
        tl.store(left + row * places + place, total, row < rows)
    else:
        tile = tl.program_id(0) - row_tiles
        output = tile * _TILE_OUTPUTS + tl.arange(0, _TILE_OUTPUTS)[:, None]
        up, stride = loras + tl.load(entry + _UP)[None, :], tl.load(entry + _UP_STRIDE)[None, :]
        first, end = tl.load(entry + _FIRST)[None, :], tl.load(entry + _END)[None, :]
        weights = load_float(up + (output - first) * stride, (output >= first) & (output < end))
        weights *= tl.load(scales + column)[None, :] * tl.load(factor)
        tl.store(right + output * places + place, weights, output < outputs)


@triton.jit
def _product(
    x: Pointer,
    is_row: tl.tensor,
    down: Pointer,
    width: tl.tensor,
    rotation: Pointer,
    dtype: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """`x` points to the start of each row, and `down` to that of each column."""
    across, along = tl.arange(0, STEP)[None, :], tl.arange(0, STEP)[:, None]
    if rotation is not None:
        back = tl.load(rotation + across * STEP + along)
    total = tl.zeros((_TILE_ROWS, _TILE_RANK), tl.float32)
    for step in range(tl.program_id(2), tl.cdiv(width, STEP), tl.num_programs(2)):
        start = step * STEP
        tile = load_float(x + start + across, is_row & (start + across < width)).to(dtype)
        if rotation is not None:
            tile = (times(tile, back) * STEP).to(dtype)
        weights = tl.load(down + start + along, start + along < width, other=0.0)
        total += times(tile, weights.to(dtype))
    return total
