"""Changes to an exported graph, where a kernel of ONNX Runtime is missing or unlike torch's."""

from collections.abc import Sequence

import onnx_ir as ir
import torch

_FLOAT = ir.DataType.FLOAT
_EXTREMES = ("ReduceMax", "ReduceMin")
_WITHOUT_KERNELS = {
    ir.DataType.BOOL: _EXTREMES,
    ir.DataType.BFLOAT16: (
        *_EXTREMES,
        "Clip",
        "ConvTranspose",
        "DepthToSpace",
        "Einsum",
        "MaxPool",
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
        infinity = torch.inf if "Min" in node.op_type else -torch.inf
        last = tape.op("CastLike", [number(infinity), tensor])
        is_narrow = usual.dtype == ir.DataType.BFLOAT16  # which `Equal` has no kernel for
        pair = [values, number(infinity)] if is_narrow else [tensor, last]
        is_last = tape.op("Cast", [tape.op("Equal", pair)], {"to": _FLOAT})
        # 1 if any is NaN, -1 if all are that infinity, or else 0.
        flag = find(tape.op("Sub", [is_nan, is_last]))
        nan = tape.op("CastLike", [number(torch.nan), tensor])
        instead = tape.op("Where", [tape.op("Greater", [flag, number(0.0)]), nan, last])
        is_wrong = tape.op("Cast", [flag], {"to": ir.DataType.BOOL})
    tape.op("Where", [is_wrong, instead, None]).type = usual.type
    return list(tape.nodes)


def _cast_operands(node: ir.Node, to: ir.DataType) -> None:
    has_settings = node.op_type.startswith(("Reduce", "Resize"))  # axes or sizes, as inputs
    operands = node.inputs[:1] if has_settings else node.inputs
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
        node.outputs[0].name = f"{usual.name}.{node.op_type}.{number}"
    usual.replace_all_uses_with(result, replace_graph_outputs=True)
    nodes[-1].replace_input_with(index, usual)
    producer.append(nodes)
