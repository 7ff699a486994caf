"""Apply a backend, and account for all the time until its calls run at full speed."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ..contract.backend import Backend, Target
from ..contract.workload import Workload
from ..models.apply import apply_backend
from ..models.tensors import shapes_in, synchronize
from ..models.torch_private import compiler_activity
from .measuring import Measurement
from .subject import Subject
from .timing import Lap, Stopwatch, Work, start_up_s

# CUDA graphs run normally on the first call, record on the second and replay from the third.
_FEWEST_FIRST_CALLS = 3
_MOST_FIRST_CALLS = 20


class CompileClock:
    """Compilation is lazy, so its cost is spread over `compile` and the calls that follow."""

    def __init__(
        self, workload: Workload, subjects: Sequence[Subject], stopwatch: Stopwatch
    ) -> None:
        self._workload = workload
        self._subjects = subjects
        self._stopwatch = stopwatch
        self._applying_s = 0.0
        self._in_compile_s: dict[str, float] = defaultdict(float)
        self._other_shapes_s: dict[str, float] = defaultdict(float)
        self._first_calls: dict[str, list[Lap]] = defaultdict(list)
        self._generations: list[tuple[Lap, bool]] = []

    def apply(self, backend: Backend, targets: Sequence[Target], started: float) -> None:
        """`started` is the `perf_counter` reading from before the backend was imported."""
        compile_target = backend.compile

        def timed_compile(target: Target) -> Callable[..., Any]:
            start = time.perf_counter()
            compiled = compile_target(target)
            self._in_compile_s[target.name] += time.perf_counter() - start
            return compiled

        backend.compile = timed_compile  # type: ignore[method-assign]
        parts = [subject.part for subject in self._subjects]
        apply_backend(backend, self._workload.pipeline, parts, targets)
        synchronize(self._workload.device)
        self._applying_s = time.perf_counter() - started

    def make_first_calls(self) -> None:
        for subject in self._subjects:
            for call in subject.seen.calls:
                laps = call_until_compiled(self._stopwatch, subject.repeatable(call))
                if shapes_in(call) == shapes_in(subject.timed_call):
                    self._first_calls[subject.name] += laps
                else:
                    fastest_s = min(lap.seconds for lap in laps)
                    self._other_shapes_s[subject.name] += start_up_s(laps, fastest_s)

    def warm_up_generation(self) -> None:
        """The pipeline's own calls can still differ from the examples, and compile again."""
        generation = _lap_and_whether_it_compiled(self._stopwatch, self._workload.generate)
        self._generations.append(generation)

    def settle(self, measurement: Measurement) -> float:
        """Now that full speed is known, fill in each target's compile time and return the total."""
        figures, total_s = measurement.figures, self._applying_s
        for subject in self._subjects:
            name, target = subject.name, figures.targets[subject.name]
            assert target.time
            laps = self._first_calls[name] + measurement.warm_up_laps[name]
            steady_ms = max(target.time.median_ms, target.time.wall_ms or 0)
            lazy_s = start_up_s(laps, steady_ms / 1000) + self._other_shapes_s[name]
            target.compile_s = self._in_compile_s[name] + lazy_s
            target.first_call_s = laps[0].seconds
            total_s += lazy_s
        steady = figures.pipeline or figures.step
        assert steady
        for lap, compiled in self._generations:
            excess_s = max(0, lap.seconds - steady.median_ms / 1000)
            total_s += excess_s if compiled else start_up_s([lap], steady.median_ms / 1000)
        return total_s


def call_until_compiled(stopwatch: Stopwatch, work: Work) -> list[Lap]:
    laps: list[Lap] = []
    compiled = True
    while len(laps) < _FEWEST_FIRST_CALLS or (compiled and len(laps) < _MOST_FIRST_CALLS):
        lap, compiled = _lap_and_whether_it_compiled(stopwatch, work)
        laps.append(lap)
    return laps


def _lap_and_whether_it_compiled(stopwatch: Stopwatch, work: Work) -> tuple[Lap, bool]:
    before = compiler_activity()
    return stopwatch.lap(work), compiler_activity() != before
