"""Find out in eager what rounding can do to a target that skips work in some of its calls."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ..models.evidence import LayerCounter
from ..models.tensors import describe, map_tensors, named_tensors
from .accuracy import ERROR_FLOOR, STEP_CACHE_TOLERANCE
from .distance import distance, is_inexact
from .generation import Generation
from .intercept import TargetCall
from .record import RecordedCall, output_leaves


def probe_cache(generation: Generation, name: str, layers: LayerCounter) -> None:
    """Rounding can tip a cache that has a threshold, and one that extrapolates magnifies it.

    A KV cache does neither, and so keeps the usual limit.
    """
    random, floor = torch.Generator().manual_seed(0), ERROR_FLOOR[generation.workload.dtype]

    def shuffled(tensor: Tensor) -> Tensor:
        return tensor.flatten()[torch.randperm(tensor.numel(), generator=random)].view_as(tensor)

    def note_tipping(expected: RecordedCall, layer_runs: int, _: dict[str, Tensor]) -> None:
        if expected.runs_fewer_layers_than(layer_runs):
            generation.record.tippable.add(name)

    def rounded(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        noise = torch.randn(tensor.shape, generator=random).to(tensor.device)
        return (tensor * (1 + floor * noise)).to(tensor.dtype)

    def note_distance(expected: RecordedCall, _: int, outputs: dict[str, Tensor]) -> None:
        for key, output in outputs.items():
            if is_inexact(output) and describe(output) == expected.layout.get(key):
                moved = distance(expected.as_stored(output), expected.outputs[key])
                if moved.overall < STEP_CACHE_TOLERANCE:  # or any output would pass
                    expected.moved_by_rounding[key] = moved

    _run_changed(generation, name, layers, shuffled, note_tipping)
    if name not in generation.record.tippable:
        _run_changed(generation, name, layers, rounded, note_distance)


def _run_changed(
    generation: Generation,
    name: str,
    layers: LayerCounter,
    change: Callable[[Tensor], Tensor],
    note: Callable[[RecordedCall, int, dict[str, Tensor]], None],
) -> None:
    """With each call's first argument changed. That is the sample, and the others may be caches."""

    def handle(call: TargetCall) -> Any:
        if call.name != name or (expected := generation.expected(call)) is None:
            return generation.answer(call)
        first, rest, kwargs = call.inputs.args[:1], call.inputs.args[1:], call.inputs.kwargs
        if not first:
            kwargs = {**kwargs, **map_tensors(change, dict(islice(kwargs.items(), 1)))}
        args, results = (*map_tensors(change, first), *rest), []
        layer_runs = layers.count(lambda: results.append(call.function(*args, **kwargs)))
        [output] = results
        note(expected, layer_runs, named_tensors(output_leaves(output)))
        expected.hand_back(named_tensors(output))
        return output

    generation.run(handle)
