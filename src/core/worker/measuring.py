"""Time a workload as it now stands. Eager and every backend go through this same code."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median

import torch

from ..contract.workload import Workload, overrides
from ..errors import BenchError
from ..protocol import Job
from ..results.figures import Figures, TargetFigures, Timing
from ..results.stats import spread
from .free_run import run_free
from .fresh import FreshCalls
from .generation import Generation
from .intercept import TargetCall
from .media import files_of_timed
from .memory import MemoryMeter
from .phases import Phases
from .record import RecordedCall
from .requests import Requests
from .telemetry import Telemetry
from .timing import SAMPLING_BUDGET_S, Lap, Stopwatch, nothing_compiles, time_generations, timing_of

SHARED_GPU = "the GPU is shared with another process, so times, power and memory may be too high"

_WIDE_INTERVAL = 0.05
_DISAGREEMENT = {"cuda": 0.15, "cpu": 0.5}
_REMEMBERED = 5
_NEGLIGIBLE_MS = 0.5
_STEP_BUDGET_S = {"cuda": 1.0, "cpu": 2.0}
"""For a pipeline's step alone, which is timed again in every generation."""
_STEP_OVER_OTHERS = 4
_SLOW_TARGET_S = 0.5


@dataclass
class Measurement:
    figures: Figures = field(default_factory=Figures)
    warm_up_laps: dict[str, list[Lap]] = field(default_factory=dict)
    calls_ms: dict[str, list[list[float]]] = field(default_factory=lambda: defaultdict(list))
    """By target, for each timed generation, the time of each call."""
    warnings: list[str] = field(default_factory=list)
    is_finite: bool = True
    """Whether every timed generation was."""


@dataclass(frozen=True)
class Meter:
    job: Job
    telemetry: Telemetry
    phases: Phases

    def measure(
        self,
        generation: Generation,
        names: Collection[str],
        requests: Requests,
        media: Path,
        has_own_allocator: bool = False,
    ) -> Measurement:
        """The named targets alone, and then whole generations.

        The first of those is the workload's own, and what it made is stored in `media`.
        """
        result = self.time_targets(generation, names, has_phases=True)
        self.phases.begin("timing")
        generation.release_record()
        with nothing_compiles("the generation"):
            self._time_generations(generation, requests, media, has_own_allocator, result)
        if requests.has_repeated_prompt:
            result.warnings.append(
                "its timed generations repeat a prompt, since the workload has too few of the same "
                "length, or no new_request; remembering a prompt would look like a gain"
            )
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
        self, generation: Generation, names: Collection[str], has_phases: bool = False
    ) -> Measurement:
        """Each in a generation, where the pipeline has set up whatever its call needs."""
        result = Measurement(Figures(targets={p.name: TargetFigures() for p in generation.parts}))
        timed = [name for name in names if generation.can_repeat(name)]

        def visit(call: TargetCall, _: RecordedCall) -> None:
            self._time_target(generation, call, has_phases, result)

        generation.replay(visit, generation.timed_calls(timed))
        result.figures.step = result.figures.targets[generation.workload.step].time
        return result

    def _time_target(
        self, generation: Generation, call: TargetCall, has_phases: bool, result: Measurement
    ) -> None:
        name, figures, work = call.name, result.figures, FreshCalls(call.function, call.inputs)
        workload, is_step = generation.workload, name == generation.workload.step
        device = workload.device
        budget_s = SAMPLING_BUDGET_S
        if workload.is_pipeline:
            budget_s = _STEP_BUDGET_S[device.type] / (1 if is_step else _STEP_OVER_OTHERS)
        stopwatch = Stopwatch(device, prepare=work.prepare, budget_s=budget_s)
        if has_phases:
            self.phases.begin("warm-up")
        is_under_load = bool(result.warm_up_laps) and not is_step
        laps = result.warm_up_laps[name] = stopwatch.warm_up(work, is_under_load)
        per_call_s = laps[-1].per_call_s
        is_timed_anyway = workload.is_pipeline and not (call.within or _repeats_itself(workload))
        if is_timed_anyway and not is_step and per_call_s > _SLOW_TARGET_S:
            return  # such as a video's decoder: do_bench would take longer than the generations
        if has_phases:
            self.phases.begin("timing")
        telemetry = self.telemetry if is_step else None
        with nothing_compiles(name):
            checked = stopwatch.time_checked(name, work, per_call_s, self.job.samples, telemetry)
        timing, load = checked.timing, checked.load
        figures.targets[name].time = timing
        result.warnings += checked.warnings
        if telemetry:
            figures.clock_mhz, figures.power_w = load.clock_mhz, load.power_w
            if load.power_w and timing.wall_ms:
                figures.energy_j = load.power_w * timing.wall_ms / 1000

    def _time_generations(
        self,
        generation: Generation,
        requests: Requests,
        media: Path,
        has_own_allocator: bool,
        result: Measurement,
    ) -> None:
        workload, figures = generation.workload, result.figures
        peaks: list[int | None] = []
        surroundings_ms: dict[str, list[float]] = defaultdict(list)
        files = files_of_timed(media)

        def generate_ms() -> float:
            request = requests.next() if peaks else workload.generate
            memory = MemoryMeter(workload.device, has_own_allocator)
            run = run_free(generation, request)
            peaks.append(memory.peak_bytes())
            figures.device_memory_bytes = memory.device_bytes()
            result.is_finite &= run.is_finite
            if files:
                run.media(workload).store(files.pop(0))
            for name, times in run.calls_ms.items() if workload.is_pipeline else ():
                result.calls_ms[name].append(times)
            for name, ms in run.surroundings_ms.items():
                surroundings_ms[name].append(ms)
            return run.ms

        if workload.is_pipeline:
            limits = (self.job.samples, None if requests.left is None else 1 + requests.left)
            most = min(filter(None, limits), default=None)
            timing = time_generations(generate_ms, workload.device, self.job.generations, most)
            in_targets = zip(*result.calls_ms.values(), strict=True)
            pairs = zip(timing.samples_ms, in_targets, strict=True)
            outside_ms = median(total - sum(map(sum, calls)) for total, calls in pairs)
            figures.pipeline, figures.outside_targets_ms = timing, max(0, outside_ms)
            figures.surroundings_ms = {name: median(ms) for name, ms in surroundings_ms.items()}
        else:
            generate_ms()
        figures.peak_memory_bytes = max(filter(None, peaks), default=None)


def _repeats_itself(workload: Workload) -> bool:
    return not overrides(workload, "generate_with_seed", "new_request")


def _reconcile(generation: Generation, name: str, result: Measurement) -> None:
    """A target's time alone is believed only if the same calls take that long in a generation."""
    record, figures = generation.record, result.figures.targets[name]
    figures.in_generation = timing_of([*map(sum, result.calls_ms[name])], "generation")
    alike = {call.index for call in record.timed_with(name)}
    typical = median if generation.can_repeat(name) else fmean
    samples = [
        typical(ms for index, ms in enumerate(calls) if index in alike)
        for calls in result.calls_ms[name]
    ]
    alone, within = figures.time, timing_of(samples, "generation")
    if alone is None:
        figures.time = within
    elif _disagree(alone, within, generation.workload.device):
        # The quickest, since one pause of the machine can move the median of a few samples.
        is_far_quicker = min(alone.samples_ms) > _REMEMBERED * within.median_ms
        if is_far_quicker and _repeats_itself(generation.workload):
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
