"""Replay a whole callable as one CUDA graph."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from ..core.contract.backend import Target
from ..core.errors import Unsupported
from ..core.models.torch_private import clear_cublas_workspaces
from .signature import Signature, split, split_call

T = TypeVar("T")

MOST_SHAPES = 32
_WARM_UP_CALLS = 2

CAPTURE_MODE = "thread_local"
"""Other threads go on allocating and launching during a capture."""
_capturing = threading.RLock()


def require_no_cache(name: str, module: Any, is_cached: bool) -> None:
    if is_cached or getattr(module, "is_cache_enabled", False):
        raise Unsupported(
            f"a CUDA graph of {name} would freeze its step cache or sparse attention; "
            "set cuda_graphs = false"
        )


def capture_obstacle(inputs: Signature) -> str | None:
    """An input whose contents a graph would bake in, and replay for every later call."""
    if any(slot.device.type != "cuda" for slot in inputs.slots):
        return "a CPU tensor"
    return next((f"a {name}" for name in inputs.opaque_types()), None)


def can_capture(inputs: Any) -> bool:
    return not capture_obstacle(split(inputs)[0])


def require_capturable(name: str, inputs: Signature) -> None:
    if obstacle := capture_obstacle(inputs):
        raise Unsupported(
            f"CUDA graphs need every input on a GPU, and {name} gets {obstacle}; "
            "set cuda_graphs = false"
        )


@contextmanager
def own_cublas_workspace() -> Iterator[None]:
    """Around a capture, so that cuBLAS takes its workspace from the graph's pool.

    Otherwise the graph writes to torch's shared workspace, which Inductor's captures free.
    Captures take turns, since one's wait for the whole GPU would ruin another.
    """
    with _capturing:
        clear_cublas_workspaces()
        try:
            yield
        finally:
            clear_cublas_workspaces()


@contextmanager
def capture_stream() -> Iterator[torch.cuda.Stream]:
    """To warm up and capture on, after the current stream's work so far and before its next."""
    with _capturing:
        stream, caller = _stream_for(torch.cuda.current_device()), torch.cuda.current_stream()
        stream.wait_stream(caller)
        with torch.cuda.stream(stream):
            yield stream
        caller.wait_stream(stream)


def side_by_side(
    work: Callable[..., T], arguments: Iterable[Sequence[Any]], gpu: torch.device | None
) -> tuple[T, T]:
    """A small call of `work` and a large one, which share no memory that either writes.

    In a graph of ours on `gpu`, the first gets a branch, and fills the gaps in the second.
    """
    small, large = arguments
    main = torch.cuda.current_stream(gpu) if gpu else None
    if not main or main != _stream_for(main.device_index):
        return work(*small), work(*large)
    branch = _stream_for(main.device_index, is_branch=True)
    branch.wait_stream(main)
    try:
        of_large = work(*large)  # first, or it might reuse memory that the branch still reads
        with torch.cuda.stream(branch):
            return work(*small), of_large
    finally:
        main.wait_stream(branch)


@functools.cache
def _stream_for(gpu: int, is_branch: bool = False) -> torch.cuda.Stream:
    """torch hands out 32 usual streams in turn, so one of those might be another thread's too."""
    return torch.cuda.Stream(gpu, priority=-2 if is_branch else -1)


def drop_oldest(graphs: dict[Any, Any]) -> None:
    """Its buffers go back to the stream that made them, which may not be the one that used them."""
    torch.cuda.current_stream().synchronize()
    del graphs[next(iter(graphs))]


def fill_slots(slots: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> None:
    for slot, tensor in zip(slots, tensors, strict=True):
        slot.copy_(tensor)


class CudaGraphed:
    """Captures a graph for each signature, and keeps those most recently used.

    They share one pool of memory, since each output is copied before the next replay.
    """

    def __init__(self, target: Target, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name, self._device = target.name, target.device
        self._function, self._module, self._is_cached = function, target.module, target.is_cached
        self._graphs: dict[Signature, _Graph] = {}
        # A replay runs no Python, so nothing that was compiled would notice these.
        target.on_change.append(self._graphs.clear)
        target.follows -= {"autocast", "gradients"}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        signature, tensors = split_call(args, kwargs)
        require_capturable(self._name, signature)
        # Streams and graphs belong to the current GPU, whichever holds the tensors.
        with torch.cuda.device(self._device):
            return self._replay(signature, tensors)

    def _replay(self, signature: Signature, tensors: Sequence[torch.Tensor]) -> Any:
        graph = self._graphs.pop(signature, None)
        if graph is None:
            require_no_cache(self._name, self._module, self._is_cached)
            if len(self._graphs) >= MOST_SHAPES:
                drop_oldest(self._graphs)
            other = next(iter(self._graphs.values()), None)
            graph = _Graph(self._function, signature, tensors, other)
            if opaque := graph.output.object_types():
                raise Unsupported(
                    f"{self._name} returns a {opaque[0]}, whose tensors a CUDA graph would "
                    "overwrite in its next call; set cuda_graphs = false"
                )
        self._graphs[signature] = graph
        return graph.replay(tensors)


class _Graph:
    def __init__(
        self,
        function: Callable[..., Any],
        signature: Signature,
        tensors: Sequence[torch.Tensor],
        sharing_with: "_Graph | None",
    ) -> None:
        with torch.inference_mode(False):  # or no call outside that mode could write to them
            self._inputs = [tensor.detach().clone() for tensor in tensors]

        def run() -> Any:
            args, kwargs = signature.filled(self._inputs)
            return function(*args, **kwargs)

        # Compiling, autotuning and cuBLAS's set-up cannot be captured, so they happen first.
        with capture_stream() as stream:
            for _ in range(_WARM_UP_CALLS):
                run()
            self._graph: torch.cuda.CUDAGraph = torch.cuda.CUDAGraph()
            pool = sharing_with._graph.pool() if sharing_with else None
            capture = torch.cuda.graph(self._graph, pool, stream, CAPTURE_MODE)
            with own_cublas_workspace(), capture:
                self.output, self._outputs = split(run())

    def replay(self, tensors: Sequence[torch.Tensor]) -> Any:
        fill_slots(self._inputs, tensors)
        self._graph.replay()
        # The next replay writes into the same memory.
        return self.output.filled([output.clone() for output in self._outputs])
