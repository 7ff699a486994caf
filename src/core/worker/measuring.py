"""Time a workload as it now stands. Eager and every backend go through this same code."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..contract.workload import Workload
from ..errors import BenchError
from ..protocol import Job
from ..results import Figures, TargetFigures, Timing
from ..torch_private import compiler_activity
from .memory import MemoryMeter
from .phases import Phases
from .subject import Subject
from .telemetry import Telemetry
from .timing import TIMER_DISAGREEMENT, Lap, Stopwatch, Work

SHARED_GPU = "the GPU is shared with another process, so times, power and memory may be too high"

_WIDE_INTERVAL = 0.05
_CROSS_CHECK_LAPS = 3
_POWER_LAPS = 6


@dataclass
class Measurement:
    figures: Figures = field(default_factory=Figures)
    warm_up_laps: dict[str, list[Lap]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    output: Any = None
    """What the last generation returned."""


@dataclass(frozen=True)
class Meter:
    job: Job
    workload: Workload
    subjects: Sequence[Subject]
    stopwatch: Stopwatch
    telemetry: Telemetry
    phases: Phases

    def measure(self, phase_prefix: str = "") -> Measurement:
        result = Measurement()
        # The step goes last, and hands a device under load over to the generations.
        for subject in sorted(self.subjects, key=lambda s: s.name == self.workload.step):
            work = subject.timed_work()
            self.phases.begin(f"{phase_prefix}warm-up")
            result.warm_up_laps[subject.name] = self.stopwatch.warm_up(work)
            self.phases.begin(f"{phase_prefix}timing")
            with _nothing_compiles(subject.name):
                self._time_target(subject.name, work, result)
        with _nothing_compiles("the generation"):
            self._time_generations(result)
        if self.telemetry.has_other_processes():
            result.warnings.append(SHARED_GPU)
        return result

    def _time_target(self, name: str, work: Work, result: Measurement) -> None:
        figures, is_step = result.figures, name == self.workload.step
        per_call_s = result.warm_up_laps[name][-1].per_call_s
        timing = self.stopwatch.time_calls(work, per_call_s, self.job.samples)
        if timing.timer == "do_bench":
            laps = _POWER_LAPS if is_step else _CROSS_CHECK_LAPS
            with self.telemetry.watching() as load:
                wall_ms = self.stopwatch.back_to_back_ms(work, per_call_s, laps)
            timing = self._cross_checked(name, work, timing, wall_ms, result.warnings)
            if is_step:
                figures.clock_mhz, figures.power_w = load.clock_mhz, load.power_w
                figures.energy_j = load.power_w and load.power_w * wall_ms / 1000
        figures.targets[name] = TargetFigures(time=timing)
        if is_step:
            figures.step = timing
            if (width := timing.estimate.relative_half_width) > _WIDE_INTERVAL:
                result.warnings.append(
                    f"the step's time is known only to ±{width:.0%}; "
                    "quiet the machine, or raise --samples"
                )

    def _cross_checked(
        self, name: str, work: Work, timing: Timing, wall_ms: float, warnings: list[str]
    ) -> Timing:
        found = f"{name} takes {timing.median_ms:.4g} ms by do_bench, {wall_ms:.4g} ms by the clock"
        if wall_ms > timing.median_ms * (1 + TIMER_DISAGREEMENT):
            warnings.append(
                f"{found}. Events miss other streams and launch overhead, so the clock is reported"
            )
            timing = self.stopwatch.time_by_wall(work, wall_ms / 1000, self.job.samples)
        elif timing.median_ms > wall_ms * (1 + TIMER_DISAGREEMENT):
            warnings.append(f"{found}. do_bench empties the L2 cache before each call")
        timing.wall_ms = wall_ms
        return timing

    def _time_generations(self, result: Measurement) -> None:
        def generate() -> None:
            result.output = None  # or the last output would add to this one's peak memory
            result.output = self.workload.generate()

        memory = MemoryMeter(self.workload.device)
        if self.workload.is_pipeline:
            result.figures.pipeline = self.stopwatch.time_generations(
                generate, self.job.generations, most=self.job.samples
            )
        else:
            generate()
        result.figures.peak_memory_bytes = memory.peak_bytes()
        result.figures.device_memory_bytes = memory.device_bytes()


@contextmanager
def _nothing_compiles(what: str) -> Iterator[None]:
    before = compiler_activity()
    yield
    if compiler_activity() != before:
        raise BenchError(
            f"Dynamo compiled again while {what} was being timed, so its time means nothing; "
            "TORCH_LOGS=recompiles puts the cause in the log"
        )
