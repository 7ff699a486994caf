"""Linear layers, in the model's own precision or in 8 bits."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ...kernels.linear import (
    Layer,
    Matrix,
    QKNorms,
    linear,
    linear_gelu,
    linear_gelu_fp8,
    linear_qkv,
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
from ...toolkit.models import without_adapter


class Dense:
    """Layers that read the same input, as one matmul. It takes their weights over."""

    operands: ClassVar[torch.dtype | None] = None
    """Unless they are in the model's dtype."""

    def __init__(self, *layers: nn.Module) -> None:
        linears: list[Any] = [without_adapter(layer) for layer in layers]
        weight = _merged([each.weight for each in linears])
        bias = _merged([each.bias for each in linears])
        self._layer = Layer(self._prepared_weight(weight), bias, weight.dtype)
        if self.operands:
            free_weights(layers)

    @staticmethod
    def prepared(x: Any) -> Matrix:
        """An input as these layers take it. Worth calling if several of them read it."""
        return x  # type: ignore[no-any-return]

    def __call__(self, x: Matrix) -> Tensor:
        return linear(self.prepared(x), self._layer)

    def write_qkv(self, x: Matrix, norms: QKNorms, out: Tensor) -> None:
        linear_qkv(self.prepared(x), self._layer, norms, out)

    def after_gelu(self, first: Self, x: Any, front: Tensor | None = None) -> Tensor:
        """This layer on the columns of `front`, then those of `gelu(first(x))`."""
        if front is None:
            return self(linear_gelu(x, first._layer))
        # Two matmuls that accumulate, so that nothing is concatenated. `front` is still in cache.
        assert isinstance(self._layer.weight, Tensor)
        for_front, for_hidden = self._layer.weight.tensor_split([front.shape[1]], dim=1)
        out = linear(front, self._layer._replace(weight=for_front))
        return out.addmm_(linear_gelu(x, first._layer), for_hidden.t())

    def _prepared_weight(self, weight: Tensor) -> Matrix:
        return weight


class Fp8Dense(Dense):
    """Weights have a scale for each output, and inputs one for each row."""

    operands = FP8

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(*layers)
        weight, bias, _ = self._layer
        assert isinstance(weight, Quantised)
        assert bias is not None
        self._bounds = largest_row_norm(weight), bias.abs().max()

    @staticmethod
    def prepared(x: Matrix) -> Quantised:
        return x if isinstance(x, Quantised) else quantise_fp8(x)

    def after_gelu(self, first: Self, x: Any, front: Tensor | None = None) -> Tensor:
        return self(linear_gelu_fp8(x, first._layer, first._bounds, front))

    def _prepared_weight(self, weight: Tensor) -> Matrix:
        return quantise_rows(weight, FP8)


class Int8Dense(Dense):
    """The same, after a rotation of both that spreads their outlier channels."""

    operands = torch.int8

    @staticmethod
    def prepared(x: Matrix) -> Quantised:
        return x if isinstance(x, Quantised) else _in_int8(x)

    def after_gelu(self, first: Self, x: Any, front: Tensor | None = None) -> Tensor:
        return self(_in_int8(linear_gelu(x, first._layer), front))

    def _prepared_weight(self, weight: Tensor) -> Matrix:
        rotation = rotation_on(weight.device, torch.float32, weight.shape[1])
        return quantise_rows(rotated(weight.float(), rotation / len(rotation)), torch.int8)


def _in_int8(x: Tensor, front: Tensor | None = None) -> Quantised:
    width = x.shape[1] + (0 if front is None else front.shape[1])
    return quantise_int8(x, rotation_on(x.device, x.dtype, width), front)


def free_weights(layers: Sequence[nn.Module]) -> None:
    """Emptied rather than cast: without their scales, 8-bit values would pass for weights."""
    for layer in layers:
        weight = without_adapter(layer).get_parameter("weight")
        weight.data = weight.new_empty(0)


def _merged(parameters: Sequence[Tensor]) -> Tensor:
    """One tensor, of which the parameters become views, so that there is no second copy."""
    if len(parameters) == 1:
        return parameters[0].detach()
    whole = torch.cat(list(parameters))
    for parameter, rows in zip(parameters, whole.split([*map(len, parameters)]), strict=True):
        parameter.data = rows
    return whole
