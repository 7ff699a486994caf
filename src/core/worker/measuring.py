"""Time a workload as it now stands. Eager and every backend go through this same code."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

import torch

from ..contract.workload import Workload
from ..errors import BenchError
from ..models.tensors import synchronize
from ..protocol import Job
from ..results.model import Figures, TargetFigures, Timing
from ..results.stats import spread
from .fresh import FreshCalls
from .generation import Generation
from .intercept import TargetCall, intercepting
from .memory import MemoryMeter
from .phases import Phases
from .record import RecordedCall
from .telemetry import Telemetry
from .timing import Lap, Stopwatch, nothing_compiles, timing_of

SHARED_GPU = "the GPU is shared with another process, so times, power and memory may be too high"

_WIDE_INTERVAL = 0.05
_DISAGREEMENT = {"cuda": 0.15, "cpu": 0.5}
_REMEMBERED = 5
_NEGLIGIBLE_MS = 0.5
_SHORTEST_MS = 1e-6
_FIRST_TIMED_SEED = 2


@dataclass
class Measurement:
    figures: Figures = field(default_factory=Figures)
    warm_up_laps: dict[str, list[Lap]] = field(default_factory=dict)
    calls_ms: dict[str, list[list[float]]] = field(default_factory=lambda: defaultdict(list))
    """By target, for each timed generation, the time of each call."""
    warnings: list[str] = field(default_factory=list)
    output: Any = None
    """What `generate` returned."""


@dataclass(frozen=True)
class Meter:
    job: Job
    telemetry: Telemetry
    phases: Phases

    def measure(
        self, generation: Generation, names: Collection[str], side: str = ""
    ) -> Measurement:
        """The named targets alone, and then whole generations."""
        result = self.time_targets(generation, names, side)
        self.phases.begin(f"{side}timing")
        with nothing_compiles("the generation"):
            self._time_generations(generation, result)
        for name in result.calls_ms:
            _reconcile(generation, name, result)
        step = result.figures.step = result.figures.targets[generation.workload.step].time
        if step and step.estimate.relative_half_width > _WIDE_INTERVAL:
            result.warnings.append(
                f"the step's time is uncertain by more than {_WIDE_INTERVAL:.0%}; "
                "quiet the machine, or raise --samples"
            )
        if self.telemetry.has_other_processes():
            result.warnings.append(SHARED_GPU)
        return result

    def time_targets(
        self, generation: Generation, names: Collection[str], side: str | None = None
    ) -> Measurement:
        """Each at its first call, where the pipeline has set up whatever that call needs.

        `side` goes before the names of the phases. Without it, the present phase goes on.
        """
        result = Measurement(Figures(targets={p.name: TargetFigures() for p in generation.parts}))
        timed = [name for name in names if not generation.skips_work(name)]

        def visit(call: TargetCall, _: RecordedCall) -> None:
            if call.index == 0 and call.name in timed:
                self._time_target(generation, call, side, result)

        generation.replay(visit)
        result.figures.step = result.figures.targets[generation.workload.step].time
        return result

    def _time_target(
        self, generation: Generation, call: TargetCall, side: str | None, result: Measurement
    ) -> None:
        name, figures, work = call.name, result.figures, FreshCalls(call.function, call.inputs)
        stopwatch = Stopwatch(generation.workload.device, prepare=work.prepare)
        self.phases.begin(self.phases.current if side is None else f"{side}warm-up")
        laps = result.warm_up_laps[name] = stopwatch.warm_up(work)
        self.phases.begin(self.phases.current if side is None else f"{side}timing")
        telemetry = self.telemetry if name == generation.workload.step else None
        with nothing_compiles(name):
            per_call_s, samples = laps[-1].per_call_s, self.job.samples
            checked = stopwatch.time_checked(name, work, per_call_s, samples, telemetry)
        timing, load = checked.timing, checked.load
        figures.targets[name].time = timing
        result.warnings += checked.warnings
        if telemetry:
            figures.clock_mhz, figures.power_w = load.clock_mhz, load.power_w
            if load.power_w and timing.wall_ms:
                figures.energy_j = load.power_w * timing.wall_ms / 1000

    def _time_generations(self, generation: Generation, result: Measurement) -> None:
        workload, figures = generation.workload, result.figures
        memory, turns = MemoryMeter(workload.device), 0

        def generate() -> None:
            nonlocal turns
            if turns:
                workload.generate_with_seed(workload.options.seed + _FIRST_TIMED_SEED + turns)
            else:
                result.output = workload.generate()
            turns += 1

        if workload.is_pipeline:
            figures.pipeline = Stopwatch(workload.device).time_generations(
                generate,
                self.job.generations,
                most=self.job.samples,
                around=lambda: _timing_calls(generation, result.calls_ms),
            )
            inside_ms = [
                sum(map(sum, each)) for each in zip(*result.calls_ms.values(), strict=True)
            ]
            pairs = zip(figures.pipeline.samples_ms, inside_ms, strict=True)
            figures.outside_targets_ms = max(0, median(total - inside for total, inside in pairs))
        else:
            generate()
        figures.peak_memory_bytes = memory.peak_bytes()
        figures.device_memory_bytes = memory.device_bytes()


@contextmanager
def _timing_calls(generation: Generation, found: dict[str, list[list[float]]]) -> Iterator[None]:
    """Of the outermost targets. On a GPU by events, for which the host never waits."""
    device, calls = generation.workload.device, generation.record.calls
    parts = [part for part in generation.parts if not calls[part.name][0].within]
    spans: dict[str, list[tuple[Any, Any]]] = {part.name: [] for part in parts}

    def now() -> Any:
        if device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def handle(call: TargetCall) -> Any:
        start, output = now(), call.proceed()
        spans[call.name].append((start, now()))
        return output

    with intercepting(generation.workload.pipeline, parts, handle):
        yield
    synchronize(device)
    for name, pairs in spans.items():
        times = (a.elapsed_time(b) if device.type == "cuda" else (b - a) * 1000 for a, b in pairs)
        found[name].append([max(ms, _SHORTEST_MS) for ms in times] or [_SHORTEST_MS])


def _reconcile(generation: Generation, name: str, result: Measurement) -> None:
    """A target's time alone is believed only if the same calls take that long in a generation."""
    record, figures = generation.record, result.figures.targets[name]
    figures.in_generation = timing_of([*map(sum, result.calls_ms[name])], "generation")
    alike = {call.index for call in record.like(name, record.calls[name][0])}
    typical = fmean if generation.skips_work(name) else median
    samples = [
        typical(ms for index, ms in enumerate(calls) if index in alike)
        for calls in result.calls_ms[name]
    ]
    alone, within = figures.time, timing_of(samples, "generation")
    if alone is None:
        figures.time = within
    elif _disagree(alone, within, generation.workload.device):
        repeats_itself = type(generation.workload).generate_with_seed is Workload.generate_with_seed
        # The quickest, since one pause of the machine can move the median of a few samples.
        if repeats_itself and min(alone.samples_ms) > _REMEMBERED * within.median_ms:
            raise BenchError(
                f"{name} takes {alone.median_ms:.4g} ms on new inputs and {within.median_ms:.4g} "
                "ms on those that every generation of this workload repeats, as if it remembered "
                "them; give the workload a generate_with_seed"
            )
        figures.time, within.wall_ms = within, alone.wall_ms
        result.warnings.append(
            f"{name} takes {alone.median_ms:.4g} ms alone and {within.median_ms:.4g} ms in a "
            "generation, so the latter is reported"
        )


def _disagree(alone: Timing, within: Timing, device: torch.device) -> bool:
    excess_ms = within.median_ms - alone.median_ms
    if device.type == "cuda" and alone.timer == "wall" and excess_ms < 0:
        return False  # events miss some of this target's work, in a generation too
    is_far = spread(alone.median_ms, within.median_ms) > _DISAGREEMENT[device.type]
    return is_far and abs(excess_ms) > _NEGLIGIBLE_MS
