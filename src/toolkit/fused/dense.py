"""Linear layers, in the model's own precision or in 8 bits."""

from typing import ClassVar, Literal

import torch
from torch import Tensor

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
from ...kernels.linear_8bit import (
    FP8,
    Quantised,
    largest_row_norm,
    quantise_rows,
    rotated,
    rotation_on,
)
from ...kernels.quantise import quantise_fp8, quantise_int8

Activation = Literal["gelu", "swiglu"]
"""The tanh form of GELU, or SiLU of the first half of the columns times the second half."""


class Dense:
    """Layers that read the same input, as one matmul. It takes their weights over."""

    operands: ClassVar[torch.dtype | None] = None
    """Unless they are in the model's dtype."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._layer = Layer(self._prepared_weight(weight), bias, weight.dtype)
        self.width, self._device = len(weight), weight.device

    def empty(self, rows: int) -> Tensor:
        """Room for its output."""
        return torch.empty(rows, self.width, dtype=self._layer.dtype, device=self._device)

    @staticmethod
    def prepared(x: Matrix) -> Matrix:
        """An input as these layers take it. Worth calling if several of them read it."""
        return x

    def __call__(self, x: Matrix, front: Tensor | None = None) -> Tensor:
        """Of the columns of `front`, then those of `x`."""
        if front is None:
            return linear(x, self._layer)
        # Two matmuls that accumulate, so that nothing is concatenated.
        assert isinstance(self._layer.weight, Tensor)
        assert isinstance(x, Tensor)
        for_front, for_x = self._layer.weight.tensor_split([front.shape[1]], dim=1)
        return linear(front, self._layer._replace(weight=for_front)).addmm_(x, for_x.t())

    def write_qkv(self, x: Matrix, norms: QKNorms, out: Tensor) -> None:
        linear_qkv(self.prepared(x), self._layer, norms, out)

    def after(
        self, activation: Activation, first: "Dense", x: Matrix, front: Tensor | None = None
    ) -> Tensor:
        """Of the columns of `front`, then those of `activation(first(x))`."""
        activated = linear_gelu if activation == "gelu" else linear_swiglu
        return self(activated(first.prepared(x), first._layer), front)

    def _prepared_weight(self, weight: Tensor) -> Matrix:
        return weight


class Fp8Dense(Dense):
    """Weights have a scale for each output, and inputs one for each row."""

    operands = FP8

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        assert isinstance(self._layer.weight, Quantised)
        largest_bias = weight.new_zeros(()) if bias is None else bias.abs().max()
        self._bounds = largest_row_norm(self._layer.weight), largest_bias

    @staticmethod
    def prepared(x: Matrix, front: Tensor | None = None) -> Quantised:
        return x if isinstance(x, Quantised) else quantise_fp8(x, front=front)

    def __call__(self, x: Matrix, front: Tensor | None = None) -> Tensor:
        return linear(self.prepared(x, front), self._layer)

    def after(
        self, activation: Activation, first: Dense, x: Matrix, front: Tensor | None = None
    ) -> Tensor:
        if activation == "gelu" and isinstance(first, Fp8Dense):
            return self(linear_gelu_fp8(first.prepared(x), first._layer, first._bounds, front))
        return super().after(activation, first, x, front)

    def _prepared_weight(self, weight: Tensor) -> Matrix:
        return quantise_rows(weight, FP8)


class Int8Dense(Dense):
    """The same, after a rotation of both that spreads their outlier channels."""

    operands = torch.int8

    @staticmethod
    def prepared(x: Matrix, front: Tensor | None = None) -> Quantised:
        if isinstance(x, Quantised):
            return x
        width = x.shape[1] + (0 if front is None else front.shape[1])
        rotation = rotation_on(x.device, x.dtype, width)
        if front is not None and front.shape[1] % len(rotation):
            x, front = torch.cat([front, x], dim=1), None
        return quantise_int8(x, rotation, front)

    def __call__(self, x: Matrix, front: Tensor | None = None) -> Tensor:
        return linear(self.prepared(x, front), self._layer)

    def _prepared_weight(self, weight: Tensor) -> Matrix:
        rotation = rotation_on(weight.device, torch.float32, weight.shape[1])
        return quantise_rows(rotated(weight.float(), rotation / len(rotation)), torch.int8)
