"""Make eager's record of a generation, with float32 references and FLOPs for a few calls."""

import inspect
import math
import traceback
from functools import partial
from types import NoneType
from typing import Any

from torch import Tensor

from ..errors import BenchError, summarise
from ..models.evidence import LayerCounter
from ..models.tensors import copied, describe, named_leaves, named_tensors, tensors_in
from .accuracy import ERROR_FLOOR, STEP_CACHE_TOLERANCE
from .distance import distance, is_inexact
from .flops import count_flops
from .generation import Generation
from .intercept import TargetCall
from .media import Media
from .own_caches import probe_cache
from .record import (
    CHANGED_INPUT,
    Record,
    RecordedCall,
    input_leaves,
    layout_of,
    output_leaves,
    outputs_of,
    result_of,
    signature_of,
    sketches_of,
)
from .reference import float32_arithmetic, in_float32
from .state import ArgumentState

_WHOLE_BELOW_BYTES = 2**25
_MOST_EAGER_ERROR = 0.5
_USUAL_ERROR_FACTOR = 1.5  # two runs of a noisy kernel differ by √2 times the error of each
_NO_FLOAT32 = "{} cannot run in float32, so it is held to eager alone"
_IF_STEP_CACHED = (
    "it has no FLOP count, and its calls after the first may be off eager's by a further "
    f"{STEP_CACHE_TOLERANCE}"
)
_IF_STATEFUL = "fewer of them have a float32 reference, and it may have no FLOP count"


def make_record(generation: Generation) -> None:
    workload, record = generation.workload, Record()
    modules = {part: part.module(workload.pipeline) for part in generation.parts}
    layers = {part.name: LayerCounter(module) for part, module in modules.items()}
    methods = {part.name: getattr(module, part.method) for part, module in modules.items()}
    callers: set[str | None] = set()

    def handle(call: TargetCall) -> Any:
        earlier, before = record.calls.setdefault(call.name, []), copied(call.inputs)
        record.order += [] if call.within else [call.name]
        callers.add(call.within)
        state = ArgumentState(call.inputs)
        output, layer_runs = layers[call.name].run(call.proceed)
        leaves = outputs_of(output, before, call.inputs)
        layout, tensors = layout_of(leaves), named_tensors(leaves)
        size = sum(tensor.nbytes for tensor in tensors.values())
        is_whole = size < _WHOLE_BELOW_BYTES or all(each.layout != layout for each in earlier)
        is_alone = not call.within and call.name not in callers
        recorded = RecordedCall(
            index=call.index,
            within=call.within,
            signature=signature_of(before),
            arguments=_arguments(call, methods[call.name]),
            inputs=_on_host(sketches_of(input_leaves(before))),
            layout=layout,
            outputs={},
            is_whole=is_whole,
            can_be_skipped=is_whole and is_alone and _is_plain_result(output, leaves),
            leaves_state=state.has_changed(),
            layer_runs=layer_runs,
        )
        recorded.outputs = _on_host({k: recorded.as_stored(v) for k, v in tensors.items()})
        earlier.append(recorded)
        generation.learn_structure(call, recorded, output)
        return output

    output = generation.run(handle)
    record.result = _on_host(result_of(output, Media.of(workload, output)))
    record.stateful = set(filter(record.skips_work, record.calls))
    generation.record = record


def add_references(generation: Generation, spread: bool, main: Record | None = None) -> None:
    """For each target's last call; with `spread`, also its middle one and each shape's first.

    `main` is the record of the workload's first generation, if this is another.
    """
    record = generation.record
    main = main or record
    record.take_state_from(main)
    for name in filter(record.skips_work, record.calls):
        if name not in record.step_cached:
            probe_cache(generation, name)

    def indices(name: str) -> set[int]:
        if name in record.stateful:
            return {0}
        # Zeros, as from a ControlNet outside its window, say nothing of eager's error.
        calls = record.calls[name]
        telling = [call for call in calls if any(map(Tensor.any, call.outputs.values()))] or calls
        others = (telling[len(telling) // 2], *record.first_of_each_shape(name)) if spread else ()
        return {call.index for call in (telling[-1], *others)}

    wanted = {name: indices(name) for name in record.calls}
    generation.replay(partial(_add_reference, generation), wanted)
    for name, calls in record.calls.items():
        first = main.calls.get(name, calls)[0]
        if _has_lost_state(generation, name, wanted[name], first):
            record.stateful.add(name)
            if first.reference:
                record.warnings.pop(_NO_FLOAT32.format(name), None)  # the state was the cause
            for call in calls[1:]:
                call.reference, call.eager_errors = {}, {}
        if name in record.step_cached:
            record.warnings[f"{name} skips work in some calls, as under a step cache"] = (
                _IF_STEP_CACHED
            )
        elif name in record.stateful:
            record.warnings[f"{name} keeps state between its calls"] = _IF_STATEFUL
        dtype = str(generation.workload.dtype).removeprefix("torch.")
        if problem := _why_meaningless(calls, dtype, name == generation.workload.step):
            raise BenchError(f"the workload's accuracy cannot be checked: {name} {problem}")


def _has_lost_state(
    generation: Generation, name: str, indices: set[int], first: RecordedCall
) -> bool:
    """Whether later references ran without what the calls before them leave in the model.

    Their distance would pass for eager's rounding, and widen the limit. So where it is well above
    that of the `first` call, or they raised, eager has to meet its own record in the same way.
    """
    calls, errors = generation.record.calls[name], [0.0]
    usual = max(_USUAL_ERROR_FACTOR * first.eager_error, ERROR_FLOOR[generation.workload.dtype])

    def repeat(call: TargetCall, expected: RecordedCall) -> None:
        args, kwargs = copied(call.inputs)
        try:
            outputs = named_tensors(output_leaves(call.function(*args, **kwargs)))
        except Exception:  # it ran while it was recorded
            traceback.print_exc()
            errors.append(math.inf)
            return
        errors.extend(
            distance(expected.as_stored(outputs[key]), expected.outputs[key]).overall
            for key in outputs.keys() & expected.eager_errors.keys()
        )

    later = (calls[index] for index in indices - {0})
    if any(call.eager_error > usual or not call.reference for call in later):
        generation.replay(repeat, {name: indices})
    return max(errors) > usual


def _add_reference(generation: Generation, call: TargetCall, expected: RecordedCall) -> None:
    workload, outputs = generation.workload, {}

    def compute() -> None:
        inputs = in_float32(copied(call.inputs))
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
        warn(_NO_FLOAT32.format(call.name), error)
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
    error = max(call.eager_error for call in calls)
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


def _is_plain_result(output: Any, leaves: dict[str, Any]) -> bool:
    """Whether the record holds all that the call leaves behind."""
    is_plain = all(
        isinstance(v, Tensor | int | str | NoneType) for v in named_leaves(output).values()
    )
    return is_plain and not any(name.startswith(CHANGED_INPUT) for name in leaves)


def _on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
