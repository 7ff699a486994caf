"""The 8-bit kernels as torch operators, which a compiler leaves whole.

They import the kernels when they are called, since a CPU may have no Triton.
"""

import torch
from torch import Tensor

from ...kernels.linear_8bit import Quantised


@torch.library.custom_op("bench_backends::quantise_fp8", mutates_args=())
def quantise_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    from ...kernels import quantise

    with torch.cuda.device(rows.device):
        values, scales = quantise.quantise_fp8(rows)
    return values, scales


@quantise_fp8.register_fake
def _(rows: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = Quantised.empty(rows.shape[0], rows.shape[1], rows.device)
    return values, scales


@torch.library.custom_op("bench_backends::fp8_linear_gelu", mutates_args=())
def fp8_linear_gelu(
    x: list[Tensor], weight: list[Tensor], bias: Tensor, largest_row_norm: Tensor
) -> tuple[Tensor, Tensor]:
    """Each list has values and scales, as the result has."""
    from ...kernels.linear import Layer, linear_gelu_fp8

    layer, bounds = (
        Layer(Quantised(*weight), bias, bias.dtype),
        (largest_row_norm, bias.abs().max()),
    )
    with torch.cuda.device(bias.device):
        values, scales = linear_gelu_fp8(Quantised(*(m.contiguous() for m in x)), layer, bounds)
    return values, scales


@fp8_linear_gelu.register_fake
def _(x: list[Tensor], weight: list[Tensor], *_: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = Quantised.empty(x[0].shape[0], weight[0].shape[0], x[0].device)
    return values, scales


@torch.library.custom_op("bench_backends::int8_linear", mutates_args=())
def int8_linear(
    rows: Tensor, rotation: Tensor, weight: list[Tensor], bias: Tensor | None, gelu: bool
) -> Tensor:
    """The result has the dtype of `rotation`."""
    from ...kernels.linear import Layer, linear, linear_gelu
    from ...kernels.quantise import quantise_int8

    layer = Layer(Quantised(*weight), bias, rotation.dtype)
    with torch.cuda.device(rows.device):
        return (linear_gelu if gelu else linear)(quantise_int8(rows, rotation), layer)


@int8_linear.register_fake
def _(rows: Tensor, rotation: Tensor, weight: list[Tensor], *_: object) -> Tensor:
    return rotation.new_empty(rows.shape[0], weight[0].shape[0])
