"""Linear layers, in the model's own precision or in fp8."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...kernels.fp8 import quantise
from ...kernels.linear_8bit import FP8, Quantised, quantise_rows, scaled_linear
from ...toolkit.models import without_adapter
from ..torch_private import linear_gelu


class Dense:
    """Layers that read the same input, as one matrix product. It takes their weights over."""

    def __init__(self, *layers: nn.Module) -> None:
        linears: list[Any] = [without_adapter(layer) for layer in layers]
        self._weight = _merged([linear.weight for linear in linears])
        self._bias = _merged([linear.bias for linear in linears])

    def __call__(self, x: Any, out: Tensor | None = None) -> Tensor:
        return torch.addmm(self._bias, x, self._weight.t(), out=out)

    def after_gelu(self, first: Self, x: Any, front: Tensor | None = None) -> Tensor:
        """This layer on the columns of `front`, then those of `gelu(first(x))`."""
        if front is None:
            return self(linear_gelu(x, first._weight, first._bias))
        # Two products that accumulate, so that nothing is concatenated. `front` is still in cache.
        for_front, for_hidden = self._weight.t().tensor_split([front.shape[1]])
        out = torch.addmm(self._bias, front, for_front)
        return out.addmm_(linear_gelu(x, first._weight, first._bias), for_hidden)


class Fp8Dense(Dense):
    """Weights have a scale for each output, and inputs one for each row."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self._weight, self._scales = quantise_rows(self._weight, FP8)
        free_weights(layers)

    def __call__(self, x: Tensor | Quantised, out: Tensor | None = None) -> Tensor:
        x, weight = (
            x if isinstance(x, Quantised) else quantise(x),
            Quantised(self._weight, self._scales),
        )
        return scaled_linear(x, weight, self._bias, self._bias.dtype, out)

    def after_gelu(self, first: Self, x: Any, front: Tensor | None = None) -> Tensor:
        return self(quantise(first(x), gelu=True, front=front))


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
