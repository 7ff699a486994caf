"""One kind of call as an ONNX graph. Its weights are inputs, so that an export holds none."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from onnxscript import optimizer
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from bench_backends import Target, Unsupported
from bench_backends.toolkit.export import WeightsAsInputs, eager_output, separate_copies
from bench_backends.toolkit.options import summarise
from bench_backends.toolkit.signature import Signature

from .rewrites import mend_extremes, mend_types
from .translations import OPSET, translations

_INDEX_FILE = "graphs.json"
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_PRODUCTS = ("Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
_16_BITS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@dataclass(frozen=True)
class Graph:
    model: ir.Model
    inputs: Signature
    output: Signature

    @property
    def multiplies_in_16_bits(self) -> bool:
        products = (each for each in self.model.graph.all_nodes() if each.op_type in _PRODUCTS)
        return all(any(v and v.dtype in _16_BITS for v in each.inputs[:2]) for each in products)


def export(target: Target, signature: Signature, inputs: Sequence[torch.Tensor]) -> Graph:
    def refusal(cause: str) -> Unsupported:
        return Unsupported(f"ONNX cannot take {target.name}: {cause}")

    output = eager_output(target.module, target.method, signature, inputs)
    flat = WeightsAsInputs(target.module, target.method, signature).eval()
    weights = [weight.detach() for weight in flat.weights.current()]
    try:
        traced = torch.export.export(flat, (*weights, *separate_copies(inputs)), strict=False)
        # The exporter's own rewrites take an epsilon of 1e-8 for zero, and delete it.
        program = torch.onnx.export(
            traced,
            verbose=False,
            opset_version=OPSET,
            optimize=False,
            custom_translation_table=translations(any(each.is_cuda for each in inputs)),
        )
    except (GuardOnDataDependentSymNode, torch.onnx.OnnxExporterError) as error:
        raise refusal(summarise(_first_cause(error))) from error
    assert program is not None
    assert program.exported_program is not None
    if program.exported_program.graph_signature.user_inputs_to_mutate:
        raise refusal("it writes to an input or a buffer")
    if any(each.shape is None or each.shape.is_dynamic() for each in program.model.graph.outputs):
        raise refusal("the shape of an output depends on values")
    optimizer.inline(program.model)
    mend_extremes(program.model.graph)
    mend_types(program.model.graph)
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    _write_each_output(program.model.graph, output)
    if any(node.op_type.startswith(_RANDOM) for node in program.model.graph.all_nodes()):
        raise refusal("it draws random numbers, which would not follow torch's seed")
    return Graph(program.model, signature, output)


def save_graphs(folder: Path, by_target: Mapping[str, Sequence[Graph]]) -> None:
    index: list[dict[str, object]] = []
    for target, graphs in by_target.items():
        for graph in graphs:
            ir.save(graph.model, folder / f"{len(index)}.onnx")
            calls = {"inputs": graph.inputs.to_json(), "output": graph.output.to_json()}
            index.append({"target": target, **calls})
    (folder / _INDEX_FILE).write_text(json.dumps(index))


def load_graphs(folder: Path) -> dict[str, list[Graph]]:
    by_target: dict[str, list[Graph]] = {}
    for number, entry in enumerate(json.loads((folder / _INDEX_FILE).read_bytes())):
        inputs, output = (Signature.from_json(entry[key]) for key in ("inputs", "output"))
        graph = Graph(ir.load(folder / f"{number}.onnx"), inputs, output)
        by_target.setdefault(entry["target"], []).append(graph)
    return by_target


def _write_each_output(graph: ir.Graph, output: Signature) -> None:
    """ONNX Runtime does not fill the tensor of an output that is also an input or another output.

    The node is a cast, since the exporter leaves some results of half precision in float32.
    """
    for index, (value, slot) in enumerate(zip(graph.outputs, output.slots, strict=True)):
        dtype = from_torch_dtype(slot.dtype)
        result = ir.val(f"result.{index}", dtype, slot.shape)
        graph.append(ir.node("Cast", [value], {"to": dtype}, outputs=[result]))
        graph.outputs[index] = result


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error
