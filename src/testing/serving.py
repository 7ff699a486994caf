"""What a server does with an optimized model: call it from threads, and take the backend off."""

import copy
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .. import Unsupported
from ..core.models.snapshot import Snapshot
from ..core.models.tensors import map_tensors, synchronize, tensors_in
from .changes import is_within_rounding
from .subject import Subject

_THREADS, _STREAMS, _ROUNDS = 4, 2, 3


@torch.no_grad()
def try_restore(subject: Subject) -> tuple[Literal["restored", "refused"], list[str]]:
    """With the problems that it found."""
    twin = copy.deepcopy(subject.model)
    eager, before = _outputs(subject, twin), Snapshot(twin)
    model = subject.optimize(copy.deepcopy(subject.model))
    optimized = _outputs(subject, model)
    try:
        model = subject.restore(model)
    except Unsupported:
        is_intact = _equal(_outputs(subject, model), optimized)
        return "refused", [] if is_intact else ["restore refused, and yet changed the output"]
    problems = [f"after restore, {each.text}" for each in Snapshot(model).differences_from(before)]
    if not _equal(_outputs(subject, model), eager):
        problems.append("after restore, the output is not eager's")
    if not _equal(_outputs(subject, subject.optimize(model)), optimized, _agree_across_builds):
        problems.append("applied again after restore, it gives another output")
    return "restored", problems


@torch.no_grad()
def thread_problems(subject: Subject) -> Iterator[str]:
    """The threads go first, so that they also meet whatever the first call sets up."""
    model = subject.optimize(copy.deepcopy(subject.model))
    device, installed = tensors_in(subject.inputs)[0].device, vars(model).get("forward")
    requests = [_varied(subject.inputs, number) for number in range(_THREADS)]
    streams = [torch.cuda.Stream(device) for _ in range(_STREAMS)] if device.type == "cuda" else []
    together = threading.Barrier(_THREADS)

    def serve(number: int) -> list[Any]:
        on_stream = torch.cuda.stream(streams[number % _STREAMS]) if streams else nullcontext()
        together.wait()
        with torch.no_grad(), on_stream:
            return [subject.call(model, requests[number]) for _ in range(_ROUNDS)]

    synchronize(device)
    with ThreadPoolExecutor(_THREADS) as pool:
        served = list(pool.map(serve, range(_THREADS)))
    synchronize(device)
    copies = [[_copies(each) for each in outputs] for outputs in served]
    for number, (request, outputs) in enumerate(zip(requests, copies, strict=True)):
        alone = _copies(subject.call(model, request))
        if not all(_equal(each, alone) for each in outputs):
            yield f"thread {number} got another result than it gets alone"
    if vars(model).get("forward") is not installed:
        yield "the threads left another forward on the model"


def _varied(inputs: dict[str, Any], number: int) -> dict[str, Any]:
    return map_tensors(lambda x: x * (1 - number / 8) if x.is_floating_point() else x, inputs)


def _outputs(subject: Subject, model: nn.Module) -> list[Tensor]:
    return _copies(subject.call(model, subject.inputs))


def _copies(output: Any) -> list[Tensor]:
    return [each.clone() for each in tensors_in(output)]


def _equal(
    first: list[Tensor], second: list[Tensor], agree: Callable[[Tensor, Tensor], bool] = torch.equal
) -> bool:
    return len(first) == len(second) and all(map(agree, first, second))


def _agree_across_builds(first: Tensor, second: Tensor) -> bool:
    """On a GPU, compilers choose kernels by timing them, and each kernel sums in its own order."""
    return torch.equal(first, second) or (first.is_cuda and is_within_rounding(first, second))
