"""Time a workload as it now stands. Eager and every backend go through this same code."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..contract.workload import Workload
from ..protocol import Job
from ..results.model import Figures, TargetFigures
from .calls import nothing_compiles, time_checked
from .memory import MemoryMeter
from .phases import Phases
from .subject import Subject
from .telemetry import Telemetry
from .timing import Lap, Stopwatch, Work

SHARED_GPU = "the GPU is shared with another process, so times, power and memory may be too high"

_WIDE_INTERVAL = 0.05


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

    @property
    def step(self) -> Subject:
        return next(subject for subject in self.subjects if subject.name == self.workload.step)

    def measure(self, phase_prefix: str = "") -> Measurement:
        result = Measurement()
        # The step goes last, and hands a device under load over to the generations.
        for subject in sorted(self.subjects, key=lambda s: s.name == self.workload.step):
            work = subject.timed_work()
            self.phases.begin(f"{phase_prefix}warm-up")
            result.warm_up_laps[subject.name] = self.stopwatch.warm_up(work)
            self.phases.begin(f"{phase_prefix}timing")
            with nothing_compiles(subject.name):
                self._time_target(subject.name, work, result)
        with nothing_compiles("the generation"):
            self._time_generations(result)
        if self.telemetry.has_other_processes():
            result.warnings.append(SHARED_GPU)
        return result

    def _time_target(self, name: str, work: Work, result: Measurement) -> None:
        figures, is_step = result.figures, name == self.workload.step
        steady, telemetry = result.warm_up_laps[name][-1], self.telemetry if is_step else None
        checked = time_checked(name, work, self.stopwatch, steady, self.job.samples, telemetry)
        timing, load = checked.timing, checked.load
        figures.targets[name] = TargetFigures(time=timing)
        result.warnings += checked.warnings
        if not is_step:
            return
        figures.step, figures.clock_mhz, figures.power_w = timing, load.clock_mhz, load.power_w
        if load.power_w and timing.wall_ms:
            figures.energy_j = load.power_w * timing.wall_ms / 1000
        if (width := timing.estimate.relative_half_width) > _WIDE_INTERVAL:
            result.warnings.append(
                f"the step's time is known only to ±{width:.0%}; "
                "quiet the machine, or raise --samples"
            )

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
