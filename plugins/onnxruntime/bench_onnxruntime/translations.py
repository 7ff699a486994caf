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

_FLOAT = ir.DataType.FLOAT
_EXTREMES = ("ReduceMax", "ReduceMin")
_WITHOUT_KERNELS = {
    ir.DataType.BOOL: _EXTREMES,
    ir.DataType.BFLOAT16: (
        *_EXTREMES,
        "ConvTranspose",
        "DepthToSpace",
        "Einsum",
        "Reciprocal",
        "ReduceL2",
        "Resize",
    ),
}
_FINDS_FLAG = {
    **dict.fromkeys(_EXTREMES, "ReduceMax"),
    **dict.fromkeys(("ArgMax", "ArgMin"), "ArgMax"),
    "MaxPool": "MaxPool",
}
"""For each operator that searches for an extreme, the one that finds the largest flag there."""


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
    grouped = op.Reshape(op.Cast(tensor, to=_FLOAT), [batch, num_groups, -1])
    centred = op.Sub(grouped, op.ReduceMean(grouped, [-1]))
    variance = op.ReduceMean(op.Mul(centred, centred), [-1])
    result = op.Reshape(op.Div(centred, op.Sqrt(op.Add(variance, eps))), [batch, channels, *rest])
    for combine, each in ((op.Mul, weight), (op.Add, bias)):
        if each is not None:
            result = combine(result, op.Reshape(op.Cast(each, to=_FLOAT), [-1] + [1] * len(rest)))
    return op.Cast(result, to=tensor.dtype)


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
    """A query that may see no key gives zeros. Only plain attention gets the fused operator."""
    has_same_heads = query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
    if (
        len(query.shape) == 4
        and has_same_heads
        and attn_mask is None
        and not (dropout_p or is_causal)
    ):
        return op.Attention(query, key, value, scale=scale)[0]
    attended = aten_scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )
    if attn_mask is None:
        return attended
    best = op.ReduceMax(op.Cast(attn_mask, to=_FLOAT), [-1])
    hidden = 0.0 if attn_mask.dtype == ir.DataType.BOOL else -torch.inf
    return op.Where(op.Equal(best, hidden), op.CastLike(0.0, attended), attended)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.squeeze.dim: _squeeze,
    torch.ops.aten.div.Tensor_mode: _divide,
    torch.ops.aten.div.Scalar_mode: _divide,
    torch.ops.aten.conv3d.default: _conv3d,
    torch.ops.aten.group_norm.default: _group_norm,
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
}


def mend_types(graph: ir.Graph) -> None:
    """Promote the parts of a concatenation, and take a type with no kernel through float32."""
    for node in list(graph.all_nodes()):
        result = node.outputs[0]
        if result.dtype and node.op_type == "Concat":
            _cast_operands(node, result.dtype)
        elif result.dtype and node.op_type in _WITHOUT_KERNELS.get(result.dtype, ()):
            _cast_operands(node, _FLOAT)
            back = ir.node("Cast", [None], {"to": result.dtype})
            back.outputs[0].type, result.type = result.type, ir.TensorType(_FLOAT)
            _continue_with([back], result, 0)


def mend_extremes(graph: ir.Graph) -> None:
    """ONNX Runtime skips NaN, and starts each search from the last finite number."""
    for node in [each for each in graph.all_nodes() if each.op_type in _FINDS_FLAG]:
        tensor = node.inputs[0]
        if tensor is not None and (not tensor.dtype or tensor.dtype.is_floating_point()):
            _continue_with(_corrections(node), node.outputs[0], 2)


def _corrections(node: ir.Node) -> Sequence[ir.Node]:
    """The last is a `Where` that lacks the usual result."""
    tape, (tensor, *axes), usual = ir.tape.Tape(), node.inputs, node.outputs[0]

    def number(value: float) -> ir.Value:
        return tape.op("Constant", [], {"value_float": value})

    def find(is_flagged: ir.Value) -> ir.Value:
        return tape.op(_FINDS_FLAG[node.op_type], [is_flagged, *axes], dict(node.attributes))

    values = tape.op("Cast", [tensor], {"to": _FLOAT})
    is_nan = tape.op("Cast", [tape.op("IsNaN", [values])], {"to": _FLOAT})
    if node.op_type.startswith("Arg"):
        axis = tape.op("Constant", [], {"value_ints": [node.attributes.get_int("axis", 0)]})
        keeps = {"keepdims": node.attributes.get_int("keepdims", 1)}
        has_nan = tape.op("ReduceMax", [is_nan, axis], keeps)
        is_wrong, instead = tape.op("Cast", [has_nan], {"to": ir.DataType.BOOL}), find(is_nan)
    else:
        last = tape.op(
            "CastLike", [number(torch.inf if "Min" in node.op_type else -torch.inf), tensor]
        )
        is_last = tape.op("Cast", [tape.op("Equal", [tensor, last])], {"to": _FLOAT})
        # 1 if any is NaN, -1 if all are that infinity, or else 0.
        flag = find(tape.op("Sub", [is_nan, is_last]))
        nan = tape.op("CastLike", [number(torch.nan), tensor])
        instead = tape.op("Where", [tape.op("Greater", [flag, number(0.0)]), nan, last])
        is_wrong = tape.op("Cast", [flag], {"to": ir.DataType.BOOL})
    tape.op("Where", [is_wrong, instead, None]).type = usual.type
    return list(tape.nodes)


def _cast_operands(node: ir.Node, to: ir.DataType) -> None:
    takes_several = node.op_type in ("Concat", "ConvTranspose", "Einsum")
    operands = node.inputs if takes_several else node.inputs[:1]
    for index, value in enumerate(operands):
        if value is not None and value.dtype != to:
            cast = ir.node("Cast", [value], {"to": to})
            cast.outputs[0].name = f"{node.outputs[0].name}.operand.{index}"
            node.prepend(cast)
            node.replace_input_with(index, cast.outputs[0])


def _continue_with(nodes: Sequence[ir.Node], usual: ir.Value, index: int) -> None:
    """The last of `nodes` takes `usual` as that input, and stands in for it everywhere else."""
    result, producer = nodes[-1].outputs[0], usual.producer()
    assert producer is not None
    result.shape = usual.shape
    for number, node in enumerate(nodes):  # a default name in a branch may be taken outside it
        node.outputs[0].name = f"{usual.name}.{number}"
    usual.replace_all_uses_with(result, replace_graph_outputs=True)
    nodes[-1].replace_input_with(index, usual)
    producer.append(nodes)
