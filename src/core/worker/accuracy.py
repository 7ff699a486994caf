"""Follow eager's record through a generation, and judge every call of every target on the way."""

import math
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..models.tensors import copied, named_tensors
from .distance import Distance, distance, is_inexact
from .generation import Generation
from .intercept import TargetCall
from .media import Media
from .record import (
    CHANGED_INPUT,
    Record,
    RecordedCall,
    input_leaves,
    layout_of,
    outputs_of,
    result_of,
    signature_of,
    sketches_of,
)
from .timing import Lap, Stopwatch

EAGER_ERROR_FACTOR = 2
ERROR_FLOOR = {torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 4e-3}
"""Eager's error can be 0, and reordered arithmetic must still pass."""
STEP_CACHE_TOLERANCE = 0.25
"""Rounding can tip a cache into skipping another step than it does in eager."""

_LOCAL_EAGER_FACTOR = 4
_LOCAL_FACTOR = 5
_PEAK_FACTOR = 15  # the worst of a million rounding errors is 5 to 8 times their mean
_FEW_VALUES = 1024
_FLOORS_WITHOUT_REFERENCE = 8
_RESULT_FLOOR = 0.05


class Limits:
    """What each output may be off by, from eager's own errors in the calls that have references."""

    def __init__(
        self,
        records: Sequence[Record],
        dtype: torch.dtype,
        tolerance: float | None,
        under_cache: Collection[str] = (),
    ) -> None:
        self._under_cache = under_cache
        self._record, self._floor, self._tolerance = records[0], ERROR_FLOOR[dtype], tolerance or 0
        self._eager: dict[str, dict[str, list[Distance]]] = defaultdict(lambda: defaultdict(list))
        for name, calls in (item for record in records for item in record.calls.items()):
            for output, error in (item for call in calls for item in call.eager_errors.items()):
                self._eager[name][output].append(error)

    def of(self, name: str, call: RecordedCall, output: str) -> Distance:
        """From the call's float32 reference if it has one, and otherwise from eager's output."""
        stored = call.outputs[output]
        floor = max(self._floor, ERROR_FLOOR.get(stored.dtype, 0))
        eager = self._eager_error(name, output, stored.numel(), floor)
        overall = max(EAGER_ERROR_FACTOR * eager.overall, floor, self._tolerance)
        local = max(_LOCAL_EAGER_FACTOR * eager.local, _LOCAL_FACTOR * overall)
        peak = max(_LOCAL_EAGER_FACTOR * eager.peak, _PEAK_FACTOR * overall)
        if call.reference:
            return Distance(overall, local, peak)
        if name in self._record.step_cached:
            return Distance(overall + STEP_CACHE_TOLERANCE, math.inf, math.inf)
        usual = overall + eager.overall, local + eager.local, peak + eager.peak
        moved = call.moved_by_rounding.get(output, Distance(0, 0, 0))
        return Distance(*map(max, usual, (EAGER_ERROR_FACTOR * each for each in moved)))

    def is_free(self, name: str, call: RecordedCall) -> bool:
        """A cache stage may skip any call but the first, and is judged by its final pictures."""
        return name in self._under_cache and call.index > 0

    def of_inputs(self) -> float:
        """They come from other components, which a backend may compile as well."""
        firsts = ((name, calls[0]) for name, calls in self._record.calls.items())
        limits = (self.of(name, call, out).overall for name, call in firsts for out in call.outputs)
        return 2 * max(limits, default=self._floor)

    def _eager_error(self, name: str, output: str, count: int, floor: float) -> Distance:
        errors = self._eager[name].get(output)
        # The error of a few values is a matter of luck, for eager as for a backend.
        luck = 1 + 8 / math.sqrt(count) if 0 < count < _FEW_VALUES else 1
        if not errors or luck > 1:
            errors = [error for each in self._eager[name].values() for error in each]
        if not errors:
            return Distance(_FLOORS_WITHOUT_REFERENCE * floor, 0, 0)
        return Distance(*(luck * max(each) for each in zip(*errors, strict=True)))


@dataclass
class Findings:
    """Of one followed generation."""

    fault: str | None = None
    """The first that was met."""
    errors: dict[str, tuple[float, float]] = field(default_factory=dict)
    """By target: its worst distance from float32 or, if larger, that of a fault; and the limit."""
    checked: Counter[str] = field(default_factory=Counter)
    laps: dict[str, dict[int, Lap]] = field(default_factory=lambda: defaultdict(dict))
    outside_s: float = 0
    skipped_flops: float = 0
    raised: dict[str, Exception] = field(default_factory=dict)


def follow(
    generation: Generation,
    limits: Limits,
    wanted: Callable[[str, RecordedCall], bool] = lambda *_: True,
    may_raise: Collection[str] = (),
) -> Findings:
    """The pipeline gets eager's outputs, so that each call meets the limit of a single call."""
    follower = _Follower(generation, limits, wanted, may_raise)
    start = time.perf_counter()
    output = generation.run(follower.handle)
    follower.findings.outside_s = time.perf_counter() - start - follower.inside_s
    follower.finish(output)
    return follower.findings


class _Follower:
    def __init__(
        self,
        generation: Generation,
        limits: Limits,
        wanted: Callable[[str, RecordedCall], bool],
        may_raise: Collection[str],
    ) -> None:
        self.findings = Findings()
        self.inside_s = 0.0
        self._generation, self._limits = generation, limits
        self._wanted, self._may_raise = wanted, may_raise
        self._input_limit = limits.of_inputs()
        self._stopwatch = Stopwatch(generation.workload.device)
        self._counts: Counter[str] = Counter()

    def handle(self, call: TargetCall) -> Any:
        self._counts[call.name] += 1
        start = time.perf_counter()
        try:
            return self._handle(call)
        finally:
            self.inside_s += 0 if call.within else time.perf_counter() - start

    def finish(self, output: Any) -> None:
        generation = self._generation
        for name in (part.name for part in generation.parts):
            count, expected = self._counts[name], len(generation.record.calls.get(name, ()))
            if count != expected:
                self._reject(f"a generation called {name} {count} times, and eager {expected}")
        result = result_of(output, Media.of(generation.workload, output))
        error = _furthest(result, generation.record.result)
        if error > max(self._input_limit, _RESULT_FLOOR):
            self._reject(f"what runs after the targets is wrong: its result is {error:.3g} off")

    def _handle(self, call: TargetCall) -> Any:
        generation, name = self._generation, call.name
        if (expected := generation.expected(call)) is None:
            return call.proceed()
        where = f"in call {call.index + 1} of {len(generation.record.calls[name])}"
        input_error = self._check_inputs(call, expected, where)
        is_wanted = self._wanted(name, expected) and name not in self.findings.raised
        if not (is_wanted or expected.leaves_state) and generation.can_skip(call):
            return generation.answer(call)
        before, results = copied(call.inputs), []
        skipped_flops = generation.skipped_flops.get(name, float)
        skipped_before = skipped_flops()
        try:
            lap = self._stopwatch.lap(lambda: results.append(call.proceed()))
        except Exception as error:
            if name not in self._may_raise or not generation.can_skip(call):
                raise
            traceback.print_exc()
            self.findings.raised[name] = error.with_traceback(None)
            return generation.answer(call)
        [output] = results
        self.findings.laps[name][call.index] = lap
        self.findings.checked[name] += 1
        outputs = outputs_of(output, before, call.inputs)
        self.findings.skipped_flops += (skipped := skipped_flops() - skipped_before)
        is_free = skipped > 0 or self._limits.is_free(name, expected)
        if fault := self._check_outputs(
            name, expected, outputs, None if is_free else 2 * input_error
        ):
            self._reject(f"{name} {fault}, {where}")
            if generation.can_skip(call):  # an output of the wrong form would crash the pipeline
                return generation.answer(call)
        generation.learn_structure(call, expected, output)
        expected.hand_back(named_tensors(outputs))
        return output

    def _check_inputs(self, call: TargetCall, expected: RecordedCall, where: str) -> float:
        if signature_of(call.inputs) != expected.signature:
            self._reject(f"{call.name} got other arguments, shapes or dtypes than eager, {where}")
            return 0
        error = _furthest(sketches_of(input_leaves(call.inputs)), expected.inputs)
        if error > self._input_limit:
            self._reject(
                f"what runs before {call.name} is wrong, or an earlier output was overwritten: "
                f"its inputs are {error:.3g} off eager's, {where}"
            )
        return min(error, self._input_limit)

    def _check_outputs(
        self, name: str, expected: RecordedCall, outputs: dict[str, Any], slack: float | None
    ) -> str | None:
        """With no `slack`, a stage may have skipped work, and any finite values will do."""
        layout = layout_of(outputs)
        for key in sorted(layout.keys() | expected.layout.keys()):
            got, wanted = (each.get(key, "nothing") for each in (layout, expected.layout))
            if key.startswith(CHANGED_INPUT) and got != wanted:
                verb = "overwrote" if key in layout else "left unchanged"
                return f"{verb} its {key}, unlike eager"
            if got != wanted:
                return f"returned {got} instead of {wanted}{_as(key)}"
        faults = [
            f"{fault}{_as(key) * (len(expected.outputs) > 1)}"
            for key in expected.outputs
            if (fault := self._check_output(name, expected, key, outputs[key], slack))
        ]
        return next(iter(faults), None)

    def _check_output(
        self, name: str, expected: RecordedCall, key: str, output: Tensor, slack: float | None
    ) -> str | None:
        exact = expected.reference.get(key, expected.outputs[key])
        if not is_inexact(output):
            values = output.cpu()
            wrong = int(((values != expected.outputs[key]) & (values != exact)).sum())
            return f"differs from eager in {wrong} of {values.numel()} values" if wrong else None
        error = distance(expected.as_stored(output), exact)
        if slack is None and math.isfinite(error.overall):
            return None
        slack = slack or 0
        overall, local, peak = self._limits.of(name, expected, key)
        overall += slack
        local += _LOCAL_FACTOR * slack
        peak += _PEAK_FACTOR * slack
        if expected.reference or error.overall > overall:
            worst = max(self.findings.errors.get(name, (0, 0)), (error.overall, overall))
            self.findings.errors[name] = worst
        if math.isinf(error.overall):
            return "returned NaN or infinity"
        if error.overall > overall:
            return f"has error {error.overall:.3g}, above the limit of {overall:.3g}"
        if error.local > local:
            return f"has error {error.local:.3g} in one place, above the limit of {local:.3g}"
        if error.peak > peak:
            return f"has error {error.peak:.3g} in one value, above the limit of {peak:.3g}"
        return None

    def _reject(self, fault: str) -> None:
        self.findings.fault = self.findings.fault or fault


def _furthest(sketches: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    if {k: v.shape for k, v in sketches.items()} != {k: v.shape for k, v in expected.items()}:
        return math.inf
    return max((distance(sketches[k], expected[k]).overall for k in expected), default=0)


def _as(key: str) -> str:
    return f" as output{''.join(f'[{part}]' for part in key.split('.'))}" if key else ""
