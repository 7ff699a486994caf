"""How much of a generation's work a stage skips."""

from collections import defaultdict
from typing import Any

from ..errors import Unsupported
from ..models.evidence import LayerCounter
from .generation import Generation
from .intercept import TargetCall
from .record import signature_of


def skipped_share(generation: Generation) -> float:
    """Of the layers that would run if every call were as full as the fullest of its shape.

    Call it before a compiler hides the layers.
    """
    workload = generation.workload
    _require_a_pipeline(generation, "a cache")
    parts = [part for part in generation.parts if part.name in generation.under_cache]
    counters = {part.name: LayerCounter(part.module(workload.pipeline)) for part in parts}
    runs: dict[object, list[int]] = defaultdict(list)

    def handle(call: TargetCall) -> Any:
        if call.name not in counters:
            return call.proceed()
        shape = call.name, str(signature_of(call.inputs))
        output, layer_runs = counters[call.name].run(call.proceed)
        runs[shape].append(layer_runs)
        return output

    generation.run(handle)
    full = sum(max(each) * len(each) for each in runs.values())
    return 1 - sum(map(sum, runs.values())) / full if full else 0.0


def share_of_flops(generation: Generation, skipped: float) -> float:
    """Of those of the targets in which a stage leaves out a part of some calls."""
    _require_a_pipeline(generation, "a stage that skips work")
    record = generation.record
    calls = ((name, call) for name in generation.skipped_flops for call in record.calls[name])
    if not (full := sum(record.flops_of(name, call) or 0 for name, call in calls)):
        raise Unsupported("what this stage skips cannot be told, since there is no FLOP count")
    return skipped / full


def _require_a_pipeline(generation: Generation, stage: str) -> None:
    if not generation.workload.is_pipeline:
        raise Unsupported(f"{stage} needs a whole generation, and this workload is one step")
