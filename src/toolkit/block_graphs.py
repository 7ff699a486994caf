"""A CUDA graph for each block, for a model whose own code has to run between them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .cuda_graphs import (
    CAPTURE_MODE,
    MOST_SHAPES,
    capture_obstacle,
    capture_stream,
    drop_oldest,
    fill_slots,
    own_cublas_workspace,
)
from .models import write_counts
from .signature import Signature, split

_MOST_SIGNATURES = 3 * MOST_SHAPES
"""Of all kinds of block together. A model has up to three."""
_ALIGNMENT = 512  # as torch's allocator has it


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    output: Signature
    outputs: list[Tensor | int]
    """A number stands for an input that the block hands on unchanged."""


class _Shape(NamedTuple):
    """Blocks that are called alike share their inputs."""

    inputs: list[Tensor]
    graphs: dict[object, _Graph]


class Slots:
    """Memory at fixed addresses for tensors of any shape. Each set of them overlays the others."""

    def __init__(self) -> None:
        self._memory: torch.UntypedStorage | None = None

    def like(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        sizes = [-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors]
        held = self._memory.nbytes() if self._memory is not None else 0
        if tensors and (self._memory is None or held < sum(sizes)):
            # Graphs hold on to the earlier memory, and doubling keeps all of that below the latest.
            self._memory = torch.UntypedStorage(max(sum(sizes), 2 * held), device=tensors[0].device)
        slots, start = [], 0
        with torch.inference_mode(False):  # or no call outside that mode could write to them
            for tensor, size in zip(tensors, sizes, strict=True):
                assert self._memory is not None
                strides = torch.empty_like(tensor, device="meta").stride()
                slot = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                slots.append(slot.set_(self._memory, start // slot.itemsize, tensor.shape, strides))
                start += size
        return slots


class BlockGraphs:
    """No graph leaves anything in their common pool, so they need the memory of one block."""

    def __init__(self) -> None:
        self._shapes: dict[Signature, _Shape] = {}
        self._inputs, self._outputs = Slots(), Slots()

    def run(self, block: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Without a graph, if none could hold these arguments."""
        signature, tensors = split(arguments)
        if capture_obstacle(signature):
            return block(**arguments)
        shape = self._shapes.pop(signature, None) or self._new_shape(tensors)
        self._shapes[signature] = shape
        fill_slots(shape.inputs, tensors)
        if block in shape.graphs:
            shape.graphs[block].graph.replay()
        else:
            shape.graphs[block] = self._capture(
                lambda: block(**signature.filled(shape.inputs)), shape.inputs
            )
        _, output, outputs = shape.graphs[block]
        # Copies, since a cache may keep them.
        return output.filled([tensors[x] if isinstance(x, int) else x.clone() for x in outputs])

    def _new_shape(self, tensors: Sequence[Tensor]) -> _Shape:
        if len(self._shapes) >= _MOST_SIGNATURES:
            drop_oldest(self._shapes)
        return _Shape(self._inputs.like(tensors), {})

    def _capture(self, call: Callable[[], Any], inputs: list[Tensor]) -> _Graph:
        """It also leaves the outputs of one real call, on which the GPU works during the capture.

        `torch.cuda.graph` would wait for that, and empty the allocator's cache for each block.
        """
        others = (each.graph for known in self._shapes.values() for each in known.graphs.values())
        pool = next((other.pool() for other in others), None)
        graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        with capture_stream():
            before = write_counts(inputs)
            output, tensors = split(call())  # compiling and cuBLAS's set-up cannot be captured
            is_unchanged = write_counts(inputs) == before
            handed_on = {id(each): n for n, each in enumerate(inputs) if is_unchanged}

            def own(results: Sequence[Tensor]) -> list[Tensor]:
                return [each for each in results if id(each) not in handed_on]

            with torch.cuda.stream(caller):
                slots = self._outputs.like(own(tensors))
            torch.cuda.current_stream().wait_stream(caller)  # whose memory the slots may have been
            fill_slots(slots, own(tensors))
            with own_cublas_workspace():
                graph.capture_begin(pool, capture_error_mode=CAPTURE_MODE)
                try:
                    fill_slots(slots, own(split(call())[1]))
                finally:
                    graph.capture_end()
        left = iter(slots)
        outputs = [handed_on[id(x)] if id(x) in handed_on else next(left) for x in tensors]
        return _Graph(graph, output, outputs)
