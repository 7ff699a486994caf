"""A generation that runs free, as a user's does, with the time of each call."""

import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from ..contract.workload import Workload
from .generation import Generation
from .intercept import TargetCall, intercepting
from .media import Media, is_finite
from .requests import Request
from .timing import Stopwatch

_SHORTEST_MS = 1e-6


@dataclass
class FreeRun:
    output: Any
    ms: float
    calls_ms: dict[str, list[float]]
    """Of the outermost targets."""
    surroundings_ms: dict[str, float]
    """Of those that call no target."""
    is_finite: bool
    """Of the last call's output. NaN spreads to there, and the pipeline then makes it black."""

    def media(self, workload: Workload) -> Media:
        media = Media.of(workload, self.output)
        media.is_finite &= self.is_finite
        return media


def run_free(generation: Generation, request: Request) -> FreeRun:
    """On a GPU the calls are timed by events, for which the host never waits."""
    workload, calls = generation.workload, generation.record.calls
    on_gpu = workload.device.type == "cuda"
    parts = [part for part in generation.parts if not calls[part.name][0].within]
    spans: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
    latest: list[Any] = []
    holds_targets: set[str] = set()
    outputs = []

    def now() -> Any:
        if not on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def handle(call: TargetCall) -> Any:
        latest.clear()
        start = now()
        latest.append(call.proceed())
        spans[call.name].append((start, now()))
        return latest[0]

    def handle_surrounding(call: TargetCall) -> Any:
        start, calls_before = now(), sum(map(len, spans.values()))
        output = call.proceed()
        if sum(map(len, spans.values())) > calls_before:
            holds_targets.add(call.name)
        spans[call.name].append((start, now()))
        return output

    def times_ms(name: str) -> list[float]:
        times = (a.elapsed_time(b) if on_gpu else (b - a) * 1000 for a, b in spans[name])
        return [max(ms, _SHORTEST_MS) for ms in times] or [_SHORTEST_MS]

    with (
        intercepting(workload.pipeline, workload.surroundings, handle_surrounding),
        intercepting(workload.pipeline, parts, handle),
    ):
        lap = Stopwatch(workload.device).lap(lambda: outputs.append(request()))
    calls_ms = {part.name: times_ms(part.name) for part in parts}
    names = (p.name for p in workload.surroundings if spans[p.name] and p.name not in holds_targets)
    surroundings_ms = {name: sum(times_ms(name)) for name in names}
    return FreeRun(outputs.pop(), lap.seconds * 1000, calls_ms, surroundings_ms, is_finite(latest))
