"""Operators whose usual translation to ONNX differs from torch, or has no CUDA kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset23 as op
from onnxscript.function_libs.torch_lib.ops.core import (
    aten_conv3d,
    aten_div_mode,
    aten_floor_divide,
)
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

OPSET = 23
"""The first with `Attention` and `RMSNormalization`. `Conv` takes bfloat16 from 22."""

_FLOAT, _DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE


def _squeeze(tensor: Any, dim: int) -> Any:
    """torch leaves a longer dimension alone, where ONNX's operator fails."""
    is_single = len(tensor.shape) and tensor.shape[dim] == 1
    return op.Squeeze(tensor, [dim]) if is_single else op.Identity(tensor)


def _divide(tensor: Any, other: Any, rounding_mode: str | None = None) -> Any:
    """The usual one takes integers through float32."""
    if not (rounding_mode and tensor.dtype.is_integer()):
        return aten_div_mode(tensor, other, rounding_mode)
    return (aten_floor_divide if rounding_mode == "floor" else op.Div)(tensor, other)


def _conv3d(tensor: Any, weight: Any, bias: Any = None, *options: Any) -> Any:
    """The usual one makes up a bias of the wrong shape."""
    if bias is None:
        bias = op.CastLike(op.Constant(value_floats=[0.0] * weight.shape[0]), tensor)
    return aten_conv3d(tensor, weight, bias, *options)


def _group_norm(
    tensor: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    """At this opset, CUDA has neither `GroupNormalization` nor `InstanceNormalization`."""
    batch, channels, *rest = tensor.shape
    grouped = op.Reshape(_widened(tensor), [batch, num_groups, -1])
    centred = op.Sub(grouped, op.ReduceMean(grouped, [-1]))
    result = op.Reshape(_over_rms(centred, [-1], eps), [batch, channels, *rest])
    for combine, each in ((op.Mul, weight), (op.Add, bias)):
        if each is not None:
            result = combine(result, op.Reshape(_widened(each, tensor), [-1] + [1] * len(rest)))
    return op.Cast(result, to=tensor.dtype)


def _rms_norm(
    tensor: Any, shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Any:
    """`RMSNormalization` computes in float32, and needs a weight of the input's type."""
    if eps is None:
        eps = torch.finfo(torch.float64 if tensor.dtype == _DOUBLE else torch.float32).eps
    if weight is not None and weight.dtype == tensor.dtype != _DOUBLE:
        return op.RMSNormalization(tensor, weight, axis=-len(shape), epsilon=eps)
    result = _over_rms(_widened(tensor), [*range(-len(shape), 0)], eps)
    if weight is not None:
        result = op.Mul(result, _widened(weight, tensor))
    return op.Cast(result, to=tensor.dtype)


def _over_rms(tensor: Any, axes: list[int], eps: float) -> Any:
    mean_square = op.ReduceMean(op.Mul(tensor, tensor), axes)
    return op.Div(tensor, op.Sqrt(op.Add(mean_square, op.CastLike(eps, tensor))))


def _widened(tensor: Any, like: Any = None) -> Any:
    """In the type that torch's kernels compute in."""
    dtype = _DOUBLE if (tensor if like is None else like).dtype == _DOUBLE else _FLOAT
    result = op.Cast(tensor, to=dtype)
    result.dtype, result.shape = dtype, tensor.shape  # onnxscript's translations read them
    return result


def _attention(is_on_cuda: bool) -> Callable[..., Any]:
    """The usual one rounds the scores to 16 bits, and hides NaN under a boolean mask."""

    def attention(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        is_plain = attn_mask is None and not (dropout_p or is_causal)
        if is_on_cuda and is_plain and _has_fused_kernel(query, key, value, scale):
            return op.Attention(query, key, value, scale=scale)[0]
        if attn_mask is not None:
            if attn_mask.dtype == ir.DataType.BOOL:
                attn_mask = op.Where(attn_mask, 0.0, -torch.inf)
            attn_mask = _widened(attn_mask, query)
        scaled = query
        if scale is not None and scale < 0:  # it takes the root
            scaled, scale = op.Neg(query), -scale
            scaled.dtype, scaled.shape = query.dtype, query.shape
        attended = aten_scaled_dot_product_attention(
            *map(_widened, (scaled, key, value)), attn_mask, dropout_p, is_causal, scale, enable_gqa
        )
        if attn_mask is not None:
            sees_nothing = op.Equal(
                op.ReduceMax(attn_mask, [-1]), op.CastLike(-torch.inf, attn_mask)
            )
            attended = op.Where(sees_nothing, op.CastLike(0.0, attended), attended)
        return op.Cast(attended, to=query.dtype)

    return attention


def _has_fused_kernel(query: Any, key: Any, value: Any, scale: float | None) -> bool:
    """Whether CUDA's `Attention` has a flash or memory-efficient one, which stores no scores."""
    shapes = query.shape, key.shape, value.shape
    fits = all(len(s) == 4 and s[:2] == query.shape[:2] and s[2] and s[3] % 8 == 0 for s in shapes)
    return fits and query.dtype != _DOUBLE and (scale is None or scale > 0)


def translations(is_on_cuda: bool) -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    return {
        aten.squeeze.dim: _squeeze,
        aten.div.Tensor_mode: _divide,
        aten.div.Scalar_mode: _divide,
        aten.conv3d.default: _conv3d,
        aten.group_norm.default: _group_norm,
        aten.rms_norm.default: _rms_norm,
        aten.scaled_dot_product_attention.default: _attention(is_on_cuda),
    }
