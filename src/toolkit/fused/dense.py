"""Run linear layers that read the same input as one matmul, in 16 bits or in 8."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import triton
from torch import Tensor

from ...core.errors import Unsupported, summarise
from ...kernels.grouped_linear import GroupedLinear
from ...kernels.launching import made_current
from ...kernels.linear import (
    Layer,
    Matrix,
    QKNorms,
    linear,
    linear_gelu,
    linear_gelu_fp8,
    linear_qkv,
    linear_swiglu,
)
from ...kernels.linear_8bit import FP8, Quantised, input_rotation
from ...kernels.low_rank import LoraTable
from ...kernels.quantise import quantise_fp8, quantise_int8
from ..models import merged
from ..quantised import QuantisedLinear

Activation = Literal["gelu", "swiglu", "swiglu, gate last"]
"""The tanh form of GELU, or SiLU of the first half of the columns times the second half, or the
other way round."""
MatrixOf = Callable[[Sequence[Any]], Tensor]
"""Gives the weights of linear layers as one matrix."""


class Matmul:
    """It owns no weights. The layers' own become views of what it multiplies by."""

    def __init__(self, loras: LoraTable | None) -> None:
        self.loras = loras

    @property
    def derives_from(self) -> list[Tensor]:
        """After a write to one of these, call `renew`. All else is read as it is at each call."""
        return self.loras.tensor_scales if self.loras else []

    def renew(self) -> None:
        """In place, since a CUDA graph may read what it derived."""
        if self.loras:
            self.loras.renew_scales()


class Modulation(Matmul):
    """Layers with a bias that read a few rows."""

    def __init__(self, linears: Sequence[Any], matrix: MatrixOf, loras: LoraTable | None) -> None:
        super().__init__(loras)
        scales = (
            merged([each.weight_scales for each in linears]) if operands_of(linears[0]) else None
        )
        weights, biases = [matrix([each]) for each in linears], [each.bias for each in linears]
        self._grouped, self._width = GroupedLinear(weights, biases, scales), sum(map(len, biases))

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        return self._grouped(x, self.loras(x, self._width, x.dtype) if self.loras else None)


class Dense(Matmul):
    def __init__(self, linears: Sequence[Any], layer: Layer, loras: LoraTable | None) -> None:
        """`layer` is from `merged_layer`, or a range of its outputs."""
        super().__init__(loras)
        self._linears, self._layer, self.operands = linears, layer, operands_of(linears[0])
        matrix = layer.weight.values if isinstance(layer.weight, Quantised) else layer.weight
        self.width, self._device = len(matrix), matrix.device
        self._bounds = self._measure_bounds() if self.operands == FP8 else ()

    @property
    def derives_from(self) -> list[Tensor]:
        layers = self._linears if self._bounds else ()
        own = [t for each in layers for t in (each.largest_row_norm, each.bias) if t is not None]
        return own + super().derives_from

    def renew(self) -> None:
        super().renew()
        if self._bounds:
            with torch.inference_mode():  # in which they may have been made
                for bound, now in zip(self._bounds, self._measure_bounds(), strict=True):
                    bound.copy_(now)

    def empty(self, rows: int) -> Tensor:
        """Room for its output."""
        return torch.empty(rows, self.width, dtype=self._layer.dtype, device=self._device)

    def __call__(self, x: Matrix, concat_input: Tensor | None = None) -> Tensor:
        """`linear(cat([concat_input, x]))`, without the copy."""
        if self.operands or concat_input is None:
            x = cast_input(x, self.operands, concat_input)
            return linear(x, self._layer_for(x))
        assert isinstance(self._layer.weight, Tensor)
        assert isinstance(x, Tensor)
        first, second = self._layer.weight.tensor_split([concat_input.shape[1]], dim=1)
        layer = self._layer_for(x, concat_input)._replace(weight=first)
        return linear(concat_input, layer).addmm_(x, second.t())

    def write_qkv(self, x: Matrix, norms: QKNorms, out: Tensor) -> None:
        x = cast_input(x, self.operands)
        linear_qkv(x, self._layer_for(x), norms, out)

    def forward_mlp(
        self, activation: Activation, up: "Dense", x: Matrix, concat_input: Tensor | None = None
    ) -> Tensor:
        """`self(activation(up(x)), concat_input)`, with the activation in `up`'s epilogue."""
        x = cast_input(x, up.operands)
        if activation == "gelu" and self.operands == up.operands == FP8:
            assert isinstance(x, Quantised)
            return self(linear_gelu_fp8(x, up._layer_for(x), up._bounds, concat_input))
        if activation == "gelu":
            return self(linear_gelu(x, up._layer_for(x)), concat_input)
        return self(linear_swiglu(x, up._layer_for(x), int(activation != "swiglu")), concat_input)

    def _layer_for(self, x: Matrix, concat_input: Tensor | None = None) -> Layer:
        """With what its LoRAs add for this input."""
        if not self.loras:
            return self._layer
        low_rank = self.loras(x, self.width, self._layer.dtype, concat_input)
        return self._layer._replace(low_rank=low_rank)

    def _measure_bounds(self) -> tuple[Tensor, ...]:
        """The largest norm of a row of the weight, and the largest magnitude in the bias."""
        norms, bias = [each.largest_row_norm for each in self._linears], self._layer.bias
        largest_bias = self.empty(0).new_zeros(()) if bias is None else bias.abs().max()
        return torch.stack(norms).max(), largest_bias


def operands_of(layer: Any) -> torch.dtype | None:
    """None if they are in the model's dtype."""
    return layer.weight_values.dtype if isinstance(layer, QuantisedLinear) else None


def cast_input(
    x: Matrix, operands: torch.dtype | None, concat_input: Tensor | None = None
) -> Matrix:
    """As layers with those operands take it, with a scale for each row."""
    if operands is None or isinstance(x, Quantised):
        return x
    if operands == FP8:
        return quantise_fp8(x, concat_input=concat_input)
    width = x.shape[1] + (0 if concat_input is None else concat_input.shape[1])
    rotation = input_rotation(x.device, x.dtype, width)
    if concat_input is not None and concat_input.shape[1] % len(rotation):
        x, concat_input = torch.cat([concat_input, x], dim=1), None
    return quantise_int8(x, rotation, concat_input)


@functools.cache
def cast_obstacle(
    device: torch.device, operands: torch.dtype, dtype: torch.dtype, width: int
) -> str | None:
    """Tries the widest input, for which a card may have too little shared memory."""
    try:
        with made_current(device):
            cast_input(torch.ones(1, width, device=device, dtype=dtype), operands)
    except triton.TritonError as failure:
        return f"the cast of {width} inputs fails on this card: {summarise(failure)}"
    return None


def stored_weight(layer: Any) -> Tensor:
    weight: Tensor = layer.weight_values if operands_of(layer) else layer.weight
    return weight


def matrix_of(linears: Sequence[Any]) -> Tensor:
    return merged([*map(stored_weight, linears)])


def merged_layer(linears: Sequence[Any], matrix: MatrixOf) -> Layer:
    def of_all(name: str) -> Tensor:
        return merged([getattr(each, name) for each in linears])

    [operands, *others] = {operands_of(each) for each in linears}
    if others:
        raise Unsupported("fused Q, K and V are one matmul, so skip must name all of them or none")
    values = matrix(linears)
    weight = Quantised(values, of_all("weight_scales")) if operands else values
    bias = of_all("bias") if any(each.bias is not None for each in linears) else None
    return Layer(weight, bias, linears[0].weight.dtype)
