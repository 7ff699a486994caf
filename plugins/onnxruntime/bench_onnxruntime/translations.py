"""Operators whose usual translation to ONNX differs from torch."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention


def _squeeze(tensor: Any, dim: int) -> Any:
    """torch leaves a longer dimension alone, where ONNX's operator fails."""
    is_single = len(tensor.shape) and tensor.shape[dim] == 1
    return op.Squeeze(tensor, [dim]) if is_single else op.Identity(tensor)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """A query that may see no key gives zeros."""
    attended = aten_scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )
    if attn_mask is None:
        return attended
    best = op.ReduceMax(op.Cast(attn_mask, to=ir.DataType.FLOAT), [-1])
    hidden = 0.0 if attn_mask.dtype == ir.DataType.BOOL else -torch.inf
    return op.Where(op.Equal(best, hidden), op.CastLike(0.0, attended), attended)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.squeeze.dim: _squeeze,
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
}
