"""How much of a generation's work a cache stage skips."""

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
    if not workload.is_pipeline:
        raise Unsupported("a cache needs a whole generation, and this workload is one step")
    parts = [part for part in generation.parts if part.name in generation.under_cache]
    counters = {part.name: LayerCounter(part.module(workload.pipeline)) for part in parts}
    runs: dict[object, list[int]] = defaultdict(list)

    def handle(call: TargetCall) -> Any:
        if call.name not in counters:
            return call.proceed()
        shape, outputs = (call.name, str(signature_of(call.inputs))), []
        runs[shape].append(counters[call.name].count(lambda: outputs.append(call.proceed())))
        return outputs[0]

    generation.run(handle)
    full = sum(max(each) * len(each) for each in runs.values())
    return 1 - sum(map(sum, runs.values())) / full if full else 0.0
