"""Export each kind of call that a target gets, and answer it from a session."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bench_backends import Backend, Target, Unsupported
from bench_backends.toolkit.blocks import refuse_frame_loop
from bench_backends.toolkit.export import LiveWeights, require_exportable, split_example
from bench_backends.toolkit.signature import split_call

from . import OnnxRuntimeOptions
from .graph import Graph, export, load_graphs, save_graphs
from .session import Session, choose_providers


class OnnxRuntime(Backend):
    must_compile = True
    has_own_allocator = True

    def __init__(self, options: OnnxRuntimeOptions) -> None:
        super().__init__(options)
        self._loaded: dict[str, list[Graph]] = {}
        self._in_use: dict[str, list[Graph]] = {}

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        for target in targets:
            choose_providers(self.options, target.device)
            if not self._loaded:
                require_exportable(target)
            refuse_frame_loop(pipeline, target, self.options.targets)

    def save(self, folder: Path) -> None:
        save_graphs(folder, self._in_use)

    def load(self, folder: Path) -> None:
        self._loaded = load_graphs(folder)

    def compile(self, target: Target) -> Callable[..., Any]:
        graphs = self._loaded.get(target.name) or _exported(target)
        # A module with no weights says nothing of where it runs.
        on_a_gpu = (slot.device for slot in graphs[0].inputs.slots if slot.device.type != "cpu")
        providers = choose_providers(self.options, next(on_a_gpu, target.device), graphs)
        weights = LiveWeights(target.module).current()
        sessions = {graph.inputs: Session(graph, weights, providers) for graph in graphs}
        self._in_use[target.name] = graphs
        target.notes["providers"] = list(providers)

        @functools.wraps(target.forward, updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            signature, inputs = split_call(args, kwargs)
            if signature not in sessions:
                raise Unsupported(
                    f"the ONNX graph of {target.name} was built for other inputs: "
                    f"{graphs[0].inputs.difference(signature)}"
                )
            return sessions[signature](inputs)

        return forward


def _exported(target: Target) -> list[Graph]:
    examples = dict(split_example(target, call) for call in target.calls)
    target.graphs += len(examples)
    return [export(target, *example) for example in examples.items()]
