"""Linear layers that read the same few rows, in one launch."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import launch
from .low_rank import LowRank
from .quantise import widened
from .tiles import Pointer, load_float, require_shape, strided

_TILE_BYTES = 16384
_ELEMENTS_A_LOAD = 8  # in int8 too: with more than the input has, the tile would be shuffled


class GroupedLinear:
    """It does not copy the weights: merging them would leave holes in memory.

    Reading them is all its time, so they may be in int8, with a scale for each output in `scales`.
    """

    def __init__(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor], scales: Tensor | None = None
    ) -> None:
        self._widths, self._inputs, self._scales = [*map(len, biases)], weights[0].shape[1], scales
        for weight, bias in zip(weights, biases, strict=True):
            require_shape("a weight", weight, len(bias), self._inputs)
            weight.data, bias.data = weight.contiguous(), bias.contiguous()
        # In pieces of equal size, a program finds its own without a search.
        self._outputs = math.gcd(*self._widths)
        self._weights = [piece for each in weights for piece in each.detach().split(self._outputs)]
        self._biases = [piece for each in biases for piece in each.detach().split(self._outputs)]
        offsets = [_offsets(self._weights), _offsets(self._biases)]
        self._offsets = torch.tensor(offsets, device=self._weights[0].device)
        self._alignment = math.gcd(_ELEMENTS_A_LOAD, *offsets[0])

    def __call__(self, x: Tensor, low_rank: LowRank | None = None) -> tuple[Tensor, ...]:
        """Each layer's output."""
        require_shape("x", x, len(x), self._inputs)
        out = x.new_empty(len(x), sum(self._widths))
        padded = triton.next_power_of_2(self._inputs)
        row_bytes = padded * self._weights[0].element_size()
        tile_rows = min(triton.next_power_of_2(self._outputs), max(1, _TILE_BYTES // row_bytes))
        launch(
            _grouped_linear,
            (triton.cdiv(self._outputs, tile_rows) * len(x), len(self._weights)),
            *strided(x),
            self._weights[0],
            self._scales,
            self._biases[0],
            self._offsets,
            out,
            len(x),
            OUTPUTS=self._outputs,
            INPUTS=self._inputs,
            PADDED_INPUTS=padded,
            ALIGNMENT=self._alignment,
            TILE_ROWS=tile_rows,
        )
        if low_rank:
            low_rank.add_to_(out)
        return out.split_with_sizes(self._widths, dim=1)


def _offsets(tensors: Sequence[Tensor]) -> list[int]:
    """From the first, in elements."""
    return [(each.data_ptr() - tensors[0].data_ptr()) // each.element_size() for each in tensors]


@triton.jit(do_not_specialize=["batch"])
def _grouped_linear(
    x: Pointer,
    x_stride: tl.tensor,
    weight: Pointer,
    scales: Pointer,
    bias: Pointer,
    offsets: Pointer,
    out: Pointer,
    batch: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PADDED_INPUTS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    """Neighbouring programs take one tile for each sample, so that all but one find it in cache."""
    tile, sample = tl.program_id(0) // batch, (tl.program_id(0) % batch).to(tl.int64)
    piece, pieces = tl.program_id(1), tl.num_programs(1)
    row, column = tile * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.arange(0, PADDED_INPUTS)[None, :]
    weight += tl.multiple_of(tl.load(offsets + piece), ALIGNMENT) + row[:, None] * INPUTS + column
    bias += tl.load(offsets + pieces + piece) + row

    products = widened(tl.load(weight, (row[:, None] < OUTPUTS) & (column < INPUTS), other=0))
    products *= load_float(x + sample * x_stride + column, column < INPUTS)
    sums = tl.sum(products, axis=1)
    if scales is not None:
        sums *= load_float(scales + piece * OUTPUTS + row, row < OUTPUTS)
    sums += load_float(bias, row < OUTPUTS)
    tl.store(out + (sample * pieces + piece) * OUTPUTS + row, sums, row < OUTPUTS)
