"""Many linear layers that read the same few rows, in one launch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import launch
from .tiles import Pointer, load_float, require_shape, strided

_TILE_ELEMENTS = 8192
_ELEMENTS_A_LOAD = 8


class GroupedLinear:
    """It reads the weights where they lie: merging them would leave gigabytes of holes."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._widths = [layer.out_features for layer in layers]
        self._inputs = layers[0].in_features
        for layer in layers:
            require_shape("a weight", layer.weight, layer.out_features, self._inputs)
            layer.weight.data, layer.bias.data = layer.weight.contiguous(), layer.bias.contiguous()
        # In pieces of equal size, a program finds its own without a search.
        self._outputs = math.gcd(*self._widths)
        self._weights = [w for layer in layers for w in layer.weight.detach().split(self._outputs)]
        self._biases = [b for layer in layers for b in layer.bias.detach().split(self._outputs)]
        offsets = [_offsets(self._weights), _offsets(self._biases)]
        self._offsets = torch.tensor(offsets, device=self._weights[0].device)
        self._alignment = math.gcd(_ELEMENTS_A_LOAD, *offsets[0])

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        """Each layer's output."""
        require_shape("x", x, len(x), self._inputs)
        out = x.new_empty(len(x), sum(self._widths))
        padded = triton.next_power_of_2(self._inputs)
        tile_rows = min(triton.next_power_of_2(self._outputs), max(1, _TILE_ELEMENTS // padded))
        launch(
            _grouped_linear,
            (triton.cdiv(self._outputs, tile_rows) * len(x), len(self._weights)),
            *strided(x),
            self._weights[0],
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
        return out.split_with_sizes(self._widths, dim=1)


def _offsets(tensors: Sequence[Tensor]) -> list[int]:
    """From the first, in elements."""
    return [(each.data_ptr() - tensors[0].data_ptr()) // each.element_size() for each in tensors]


@triton.jit(do_not_specialize=["batch"])
def _grouped_linear(
    x: Pointer,
    x_stride: tl.tensor,
    weight: Pointer,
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

    products = load_float(weight, (row[:, None] < OUTPUTS) & (column < INPUTS))
    products *= load_float(x + sample * x_stride + column, column < INPUTS)
    sums = tl.sum(products, axis=1) + load_float(bias, row < OUTPUTS)
    tl.store(out + (sample * pieces + piece) * OUTPUTS + row, sums, row < OUTPUTS)
