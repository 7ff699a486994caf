"""One kind of call as an ONNX graph. Its weights are inputs, so that an export holds none."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18

from bench_backends import Target, Unsupported
from bench_backends.toolkit.export import WeightsAsInputs
from bench_backends.toolkit.models import copied
from bench_backends.toolkit.signature import Signature, split

_INDEX_FILE = "graphs.json"


@dataclass(frozen=True)
class Graph:
    model: ir.Model
    inputs: Signature
    output: Signature


def export(target: Target, signature: Signature, inputs: Sequence[torch.Tensor]) -> Graph:
    args, kwargs = signature.filled(copied(inputs))
    output, _ = split(target.forward(*args, **kwargs))
    flat = WeightsAsInputs(target.module, target.method, signature).eval()
    weights = [weight.detach() for weight in flat.weights.current()]
    try:
        program = torch.onnx.export(
            flat,
            (*weights, *copied(inputs)),
            dynamo=True,
            verbose=False,
            custom_translation_table={torch.ops.aten.squeeze.dim: _squeeze},
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(_first_cause(error)).partition("\n")[0]
        raise Unsupported(f"torch.onnx.export cannot take {target.name}: {cause}") from error
    assert program is not None
    assert program.exported_program is not None
    if program.exported_program.graph_signature.user_inputs_to_mutate:
        raise Unsupported(f"{target.name} writes to an input or a buffer, which ONNX cannot do")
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


def _squeeze(tensor: Any, dim: int) -> Any:
    """torch leaves a longer dimension alone, where ONNX's operator fails."""
    return opset18.Squeeze(tensor, [dim]) if tensor.shape[dim] == 1 else opset18.Identity(tensor)


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error
