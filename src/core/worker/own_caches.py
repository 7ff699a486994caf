"""Find out in eager what rounding can do to a target that skips work in some of its calls."""

import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from ..models.evidence import LayerCounter
from ..models.tensors import describe, map_tensors, named_tensors
from .accuracy import EAGER_ERROR_FACTOR, ERROR_FLOOR, STEP_CACHE_TOLERANCE
from .distance import distance, is_inexact
from .generation import Generation
from .intercept import TargetCall
from .record import RecordedCall, differ_in_work, output_leaves

_MAGNIFIES_ABOVE = 2

_Outputs = dict[str, Tensor]


def probe_cache(generation: Generation, name: str) -> None:
    """Rounding can tip a cache that has a threshold, and one that extrapolates magnifies it.

    A KV cache does neither, and so keeps the usual limit.
    """
    record = generation.record
    if _decides_by_values(generation, name):
        record.step_cached.add(name)
        return
    first, *later = _measure_rounding(generation, name)
    allowed = EAGER_ERROR_FACTOR * max(later, default=0)
    if allowed > STEP_CACHE_TOLERANCE:
        record.step_cached.add(name)
    elif allowed > EAGER_ERROR_FACTOR * _MAGNIFIES_ABOVE * first:
        problem = f"{name} has a cache that magnifies rounding"
        record.warnings[problem] = f"a later call may be off eager's by {allowed:.2g}"


def _decides_by_values(generation: Generation, name: str) -> bool:
    """Whether it skips other work when the sample and what its layers compute are scrambled."""
    offsets, pairs = random.Random(0), []

    def scrambled(tensor: Tensor) -> Tensor:
        return tensor.roll(offsets.randint(0, tensor.numel()))

    def scramble_layer(layer: nn.Module, _: Any, output: Any) -> Any:
        return map_tensors(scrambled, output) if isinstance(layer, nn.Linear) else None

    def note(expected: RecordedCall, layer_runs: int, _: _Outputs) -> None:
        pairs.append((expected.layer_runs, layer_runs))

    hooked = partial(register_module_forward_hook, scramble_layer)
    _run_changed(generation, name, scrambled, note, hooked)
    return any(map(differ_in_work, pairs))


def _measure_rounding(generation: Generation, name: str) -> list[float]:
    """Fills in each call's `moved_by_rounding`, and returns the furthest of each."""
    noise, floor = torch.Generator().manual_seed(0), ERROR_FLOOR[generation.workload.dtype]

    def rounded(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        factors = 1 + floor * torch.randn(tensor.shape, generator=noise).to(tensor.device)
        return (tensor * factors).to(tensor.dtype)

    def note(expected: RecordedCall, _: int, outputs: _Outputs) -> None:
        expected.moved_by_rounding = {
            key: distance(expected.as_stored(output), expected.outputs[key])
            for key, output in outputs.items()
            if is_inexact(output) and describe(output) == expected.layout.get(key)
        }

    _run_changed(generation, name, rounded, note)
    return [
        max((moved.overall for moved in call.moved_by_rounding.values()), default=0)
        for call in generation.record.calls[name]
    ]


def _run_changed(
    generation: Generation,
    name: str,
    change: Callable[[Tensor], Tensor],
    note: Callable[[RecordedCall, int, _Outputs], None],
    context: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> None:
    """With each call's first argument changed. That is the sample, and the others may be caches."""
    [part] = (part for part in generation.parts if part.name == name)
    layers = LayerCounter(part.module(generation.workload.pipeline))

    def handle(call: TargetCall) -> Any:
        if call.name != name or (expected := generation.expected(call)) is None:
            return generation.answer(call)
        first, rest, kwargs = call.inputs.args[:1], call.inputs.args[1:], call.inputs.kwargs
        if not first:
            kwargs = {**kwargs, **map_tensors(change, dict(islice(kwargs.items(), 1)))}
        args = (*map_tensors(change, first), *rest)
        with context():
            output, layer_runs = layers.run(partial(call.function, *args, **kwargs))
        note(expected, layer_runs, named_tensors(output_leaves(output)))
        expected.hand_back(named_tensors(output))
        return output

    generation.run(handle)
