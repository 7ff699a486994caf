"""Run linear layers that read the same input as one matmul, in 16 bits or in 8."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ...core.errors import Unsupported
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
from ...kernels.quantise import quantise_fp8, quantise_int8
from ..models import merged
from ..quantised import QuantisedLinear

Activation = Literal["gelu", "swiglu"]
"""The tanh form of GELU, or SiLU of the first half of the columns times the second half."""


class Dense:
    """It owns no weights. The layers' own become views of the matrix that it multiplies by."""

    def __init__(self, linears: Sequence[Any], layer: Layer) -> None:
        """`layer` is from `merged_layer`, or a range of its outputs."""
        self._linears, self._layer, self.operands = linears, layer, operands_of(linears[0])
        matrix = layer.weight.values if isinstance(layer.weight, Quantised) else layer.weight
        self.width, self._device = len(matrix), matrix.device
        self._bounds = self._measure_bounds() if self.operands == FP8 else ()

    @property
    def bounded_by(self) -> list[Tensor]:
        """After a write to one of these, call `renew_bounds`."""
        layers = self._linears if self._bounds else ()
        return [t for each in layers for t in (each.largest_row_norm, each.bias) if t is not None]

    def renew_bounds(self) -> None:
        """In place, since a CUDA graph may read them."""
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
            return linear(cast_input(x, self.operands, concat_input), self._layer)
        assert isinstance(self._layer.weight, Tensor)
        assert isinstance(x, Tensor)
        first, second = self._layer.weight.tensor_split([concat_input.shape[1]], dim=1)
        return linear(concat_input, self._layer._replace(weight=first)).addmm_(x, second.t())

    def write_qkv(self, x: Matrix, norms: QKNorms, out: Tensor) -> None:
        linear_qkv(cast_input(x, self.operands), self._layer, norms, out)

    def forward_mlp(
        self, activation: Activation, up: "Dense", x: Matrix, concat_input: Tensor | None = None
    ) -> Tensor:
        """`self(activation(up(x)), concat_input)`, with the activation in `up`'s epilogue."""
        x = cast_input(x, up.operands)
        if activation == "gelu" and self.operands == up.operands == FP8:
            assert isinstance(x, Quantised)
            return self(linear_gelu_fp8(x, up._layer, up._bounds, concat_input))
        activated = linear_gelu if activation == "gelu" else linear_swiglu
        return self(activated(x, up._layer), concat_input)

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


def merged_layer(linears: Sequence[Any]) -> Layer:
    def of_all(name: str) -> Tensor:
        return merged([getattr(each, name) for each in linears])

    [operands, *others] = {operands_of(each) for each in linears}
    if others:
        raise Unsupported("fused Q, K and V are one matmul, so skip must name all of them or none")
    weight: Matrix = (
        Quantised(of_all("weight_values"), of_all("weight_scales"))
        if operands
        else of_all("weight")
    )
    bias = of_all("bias") if any(each.bias is not None for each in linears) else None
    return Layer(weight, bias, linears[0].weight.dtype)
