"""A CUDA graph for each block, for a model whose own code has to run between them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...toolkit.cuda_graphs import (
    CAPTURE_MODE,
    capture_stream,
    drop_oldest,
    own_cublas_workspace,
    require_capturable,
)
from ...toolkit.signature import Signature, split

_MOST_SIGNATURES = 12
"""Of all kinds of block together: four shapes of a model that has three."""


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    output: Signature
    outputs: list[Tensor]


class _Shape(NamedTuple):
    """Blocks that are called alike share their inputs and outputs."""

    inputs: list[Tensor]
    outputs: dict[Signature, list[Tensor]]
    graphs: dict[object, _Graph]


class BlockGraphs:
    """No graph leaves anything in their common pool, so they need the memory of one block."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._shapes: dict[Signature, _Shape] = {}

    def run(self, block: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        signature, tensors = split(arguments)
        shape = self._shapes.pop(signature, None) or self._new_shape(tensors)
        self._shapes[signature] = shape
        for slot, tensor in zip(shape.inputs, tensors, strict=True):
            slot.copy_(tensor)
        if block not in shape.graphs:
            shape.graphs[block] = self._capture(
                lambda: block(**signature.filled(shape.inputs)), shape
            )
        graph, output, outputs = shape.graphs[block]
        graph.replay()
        return output.filled([each.clone() for each in outputs])  # a cache may keep them

    def _new_shape(self, tensors: Sequence[Tensor]) -> _Shape:
        require_capturable(self._name, tensors)
        if len(self._shapes) >= _MOST_SIGNATURES:
            drop_oldest(self._shapes)
        return _Shape(_slots_like(tensors), {}, {})

    def _capture(self, call: Callable[[], Any], shape: _Shape) -> _Graph:
        """Without `torch.cuda.graph`, which would empty the allocator's cache for each block."""
        others = (each.graph for known in self._shapes.values() for each in known.graphs.values())
        pool = next((other.pool() for other in others), None)
        graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        with capture_stream():
            output, tensors = split(call())  # compiling and cuBLAS's set-up cannot be captured
            with torch.cuda.stream(caller):
                outputs = shape.outputs.setdefault(output, _slots_like(tensors))
            with own_cublas_workspace():
                graph.capture_begin(pool, capture_error_mode=CAPTURE_MODE)
                try:
                    for slot, tensor in zip(outputs, split(call())[1], strict=True):
                        slot.copy_(tensor)
                finally:
                    graph.capture_end()
        return _Graph(graph, output, outputs)


def _slots_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    with torch.inference_mode(False):  # or no call outside that mode could write to them
        return [torch.empty_like(tensor, requires_grad=False) for tensor in tensors]
