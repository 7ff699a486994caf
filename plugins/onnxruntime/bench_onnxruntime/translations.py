"""Operators whose usual translation to ONNX differs from torch."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops.core import aten_div_mode, aten_floor_divide
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

_FINDS_NAN = {
    **dict.fromkeys(("ReduceMax", "ReduceMin"), "ReduceMax"),
    **dict.fromkeys(("ArgMax", "ArgMin"), "ArgMax"),
    "MaxPool": "MaxPool",
}
"""For each operator that skips NaN, the one that finds it among flags from `IsNaN`."""


def _squeeze(tensor: Any, dim: int) -> Any:
    """torch leaves a longer dimension alone, where ONNX's operator fails."""
    is_single = len(tensor.shape) and tensor.shape[dim] == 1
    return op.Squeeze(tensor, [dim]) if is_single else op.Identity(tensor)


def _divide(tensor: Any, other: Any, rounding_mode: str | None = None) -> Any:
    """The usual one takes integers through float32."""
    if not (rounding_mode and tensor.dtype.is_integer()):
        return aten_div_mode(tensor, other, rounding_mode)
    return (aten_floor_divide if rounding_mode == "floor" else op.Div)(tensor, other)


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
    torch.ops.aten.div.Tensor_mode: _divide,
    torch.ops.aten.div.Scalar_mode: _divide,
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
}


def propagate_nan(graph: ir.Graph) -> None:
    """torch takes NaN for both the largest value and the smallest, where ONNX Runtime skips it."""
    for node in [each for each in graph.all_nodes() if each.op_type in _FINDS_NAN]:
        tape, (tensor, *axes), usual = ir.tape.Tape(), node.inputs, node.outputs[0]
        if tensor is None or (tensor.dtype and not tensor.dtype.is_floating_point()):
            continue
        as_float, attributes = {"to": ir.DataType.FLOAT}, dict(node.attributes)
        flags = tape.op("Cast", [tape.op("IsNaN", [tape.op("Cast", [tensor], as_float)])], as_float)
        found = tape.op(_FINDS_NAN[node.op_type], [flags, *axes], attributes)
        if node.op_type.startswith("Arg"):
            axis = tape.op("Constant", [], {"value_ints": [node.attributes.get_int("axis", 0)]})
            keeps = {"keepdims": node.attributes.get_int("keepdims", 1)}
            instead, found = found, tape.op("ReduceMax", [flags, axis], keeps)
        else:
            nan = tape.op("Constant", [], {"value_float": torch.nan})
            instead = tape.op("CastLike", [nan, tensor])
        result = tape.op(
            "Where", [tape.op("Cast", [found], {"to": ir.DataType.BOOL}), instead, None]
        )
        result.type, result.shape = usual.type, usual.shape
        usual.replace_all_uses_with(result, replace_graph_outputs=True)
        tape.nodes[-1].replace_input_with(2, usual)
        node.append(tape.nodes)
