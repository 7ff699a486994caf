"""Make eager's record of a generation, with float32 references and FLOPs for a few calls."""

import inspect
import math
import traceback
from types import NoneType
from typing import Any

from torch import Tensor

from ..contract.backend import Call
from ..errors import BenchError, summarise
from ..models.evidence import LayerCounter
from ..models.tensors import copied, describe, named_leaves, named_tensors, tensors_in
from .accuracy import ERROR_FLOOR
from .distance import distance, is_inexact
from .flops import count_flops
from .generation import Generation
from .intercept import TargetCall
from .media import Media
from .record import (
    CHANGED_INPUT,
    Record,
    RecordedCall,
    input_leaves,
    layout_of,
    output_leaves,
    outputs_of,
    result_of,
    same,
    signature_of,
    sketches_of,
)
from .reference import float32_arithmetic, in_float32
from .state import held_in

_WHOLE_BELOW_BYTES = 2**25
_MOST_EAGER_ERROR = 0.5
_STATE_OVER_NOISE = 3
_IF_STATEFUL = "fewer of them have a float32 reference, and it may have no FLOP count"


def make_record(generation: Generation) -> None:
    workload, record = generation.workload, Record()
    modules = {part: part.module(workload.pipeline) for part in generation.parts}
    layers = {part.name: LayerCounter(module) for part, module in modules.items()}
    methods = {part.name: getattr(module, part.method) for part, module in modules.items()}
    callers: set[str | None] = set()

    def handle(call: TargetCall) -> Any:
        earlier, before, results = record.calls.setdefault(call.name, []), copied(call.inputs), []
        record.order += [] if call.within else [call.name]
        callers.add(call.within)
        held = copied(held_in(call.inputs))
        layer_runs = layers[call.name].count(lambda: results.append(call.proceed()))
        [output] = results
        leaves = outputs_of(output, before, call.inputs)
        layout, tensors = layout_of(leaves), named_tensors(leaves)
        size = sum(tensor.nbytes for tensor in tensors.values())
        is_whole = size < _WHOLE_BELOW_BYTES or all(each.layout != layout for each in earlier)
        leaves_state = not _still_holds(call.inputs, held)
        is_alone = not (call.within or call.name in callers or leaves_state)
        recorded = RecordedCall(
            index=call.index,
            within=call.within,
            signature=signature_of(before),
            arguments=_arguments(call, methods[call.name]),
            held={path: describe(v) for path, v in sorted(held.items()) if isinstance(v, Tensor)},
            leaves_state=leaves_state,
            inputs=_on_host(sketches_of(input_leaves(before))),
            layout=layout,
            outputs={},
            is_whole=is_whole,
            can_be_skipped=is_whole and is_alone and _is_plain_result(output),
            layer_runs=layer_runs,
        )
        recorded.outputs = _on_host({k: recorded.as_stored(v) for k, v in tensors.items()})
        earlier.append(recorded)
        generation.learn_structure(call, recorded, output)
        return output

    output = generation.run(handle)
    record.result = _on_host(result_of(output, Media.of(workload, output)))
    generation.record = record


def add_references(generation: Generation, spread: bool) -> None:
    """For each target's last call; with `spread`, also its middle one and each shape's first."""
    record = generation.record

    def indices(name: str) -> set[int]:
        if record.needs_earlier_calls(name):
            return {0}
        # Zeros, as from a ControlNet outside its window, say nothing of eager's error.
        calls = record.calls[name]
        telling = [call for call in calls if any(map(Tensor.any, call.outputs.values()))] or calls
        others = (telling[len(telling) // 2], *record.first_of_each_shape(name)) if spread else ()
        return {call.index for call in (telling[-1], *others)}

    for name in record.calls:
        if _is_stateful(generation, name, indices(name)):
            record.stateful.add(name)
            record.warnings[f"{name} keeps state between its calls"] = _IF_STATEFUL
    wanted = {name: indices(name) for name in record.calls}

    def visit(call: TargetCall, expected: RecordedCall) -> None:
        if call.index in wanted[call.name]:
            _add_reference(generation, call, expected)

    generation.replay(visit)
    for name, calls in record.calls.items():
        dtype = str(generation.workload.dtype).removeprefix("torch.")
        if problem := _why_meaningless(calls, dtype, name == generation.workload.step):
            raise BenchError(f"the workload's accuracy cannot be checked: {name} {problem}")


def _is_stateful(generation: Generation, name: str, indices: set[int]) -> bool:
    """Whether eager misses its own record when these calls are made as a reference's are.

    A reference would then miss it too, and that distance would pass for eager's rounding.
    """
    if indices == {0}:
        return False
    error = _error_of_extra_calls(generation, name, indices)
    if error <= ERROR_FLOOR[generation.workload.dtype]:
        return False
    return error > _STATE_OVER_NOISE * _error_of_extra_calls(generation, name, {0})


def _error_of_extra_calls(generation: Generation, name: str, indices: set[int]) -> float:
    errors = [0.0]

    def visit(call: TargetCall, expected: RecordedCall) -> None:
        if call.name == name and call.index in indices:
            args, kwargs = expected.copy_inputs(call.inputs)
            outputs = named_tensors(output_leaves(call.function(*args, **kwargs)))
            errors.extend(
                distance(expected.as_stored(output), expected.outputs[key]).overall
                for key, output in outputs.items()
                if is_inexact(output)
            )

    try:
        generation.replay(visit)
    except Exception:  # as from a cache that was never filled
        return math.inf
    return max(errors)


def _add_reference(generation: Generation, call: TargetCall, expected: RecordedCall) -> None:
    workload, outputs = generation.workload, {}

    def compute() -> None:
        inputs = in_float32(expected.copy_inputs(call.inputs))
        with workload.reference_settings(), float32_arithmetic(workload.device):
            outputs.update(output_leaves(call.function(*inputs.args, **inputs.kwargs)))
        outputs.update({CHANGED_INPUT + k: leaf for k, leaf in input_leaves(inputs).items()})

    def warn(problem: str, error: Exception) -> None:
        traceback.print_exc()
        generation.record.warnings.setdefault(problem, summarise(error))

    try:
        try:
            expected.flops = count_flops(compute)
        except Exception as error:
            compute()
            warn(f"the FLOPs of {call.name} could not be counted", error)
        reference = {name: expected.as_stored(outputs[name]) for name in expected.outputs}
    except Exception as error:
        warn(f"{call.name} cannot run in float32, so it is held to eager alone", error)
        return
    expected.reference = _on_host(reference)
    expected.eager_errors = {
        name: distance(expected.outputs[name].to(exact.device), exact)
        for name, exact in reference.items()
        if is_inexact(exact)
    }


def _why_meaningless(calls: list[RecordedCall], dtype: str, must_be_nonzero: bool) -> str | None:
    """Against such a record any backend would pass, or none."""
    outputs = [tensor for call in calls for tensor in call.outputs.values()]
    error = max((each.overall for call in calls for each in call.eager_errors.values()), default=0)
    if must_be_nonzero and not any(tensor.any() for tensor in outputs):
        return "returns no tensor, or only zeros"
    # Eager goes first: the reference gets its inputs, and so inherits an earlier step's overflow.
    if not all(tensor.isfinite().all() for tensor in outputs):
        advice = {
            "float16": "it overflows above 65504, so try --dtype bfloat16 or --dtype float32",
            "bfloat16": "try --dtype float32",
        }.get(dtype, "check its weights and inputs")
        return f"returns NaN or infinity in {dtype}; {advice}"
    if not all(each.isfinite().all() for call in calls for each in call.reference.values()):
        return f"returns NaN or infinity in float32, though not in {dtype}, so it has no reference"
    if error >= _MOST_EAGER_ERROR:
        causes = "is it random" if dtype == "float32" else f"is it random, or {dtype} too coarse"
        return f"has error {error:.2g} already in eager; {causes}?"
    return None


def _arguments(call: TargetCall, method: Any) -> dict[str, str]:
    parameters = inspect.signature(method).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    args, kwargs = call.inputs
    positional = {names[i] if i < len(names) else str(i): arg for i, arg in enumerate(args)}
    return {
        name: ", ".join(map(describe, tensors))
        for name, value in (positional | kwargs).items()
        if (tensors := tensors_in(value))
    }


def _still_holds(inputs: Call, before: dict[str, Any]) -> bool:
    def is_unchanged(old: Any, new: Any) -> bool:
        are_tensors = isinstance(old, Tensor) and isinstance(new, Tensor)
        return same(old, new) if are_tensors else old is new

    now = held_in(inputs)
    return now.keys() == before.keys() and all(is_unchanged(before[k], now[k]) for k in now)


def _is_plain_result(output: Any) -> bool:
    """Whether the record holds all of it."""
    return all(isinstance(v, Tensor | int | str | NoneType) for v in named_leaves(output).values())


def _on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
