"""Eager's half of a job. What depends only on the case is shared by an environment's workers."""

import pickle
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ..contract.backend import Call
from ..contract.workload import Part, Workload
from ..errors import BenchError
from ..files import write_bytes
from ..models.architecture import digest
from ..models.capture import Recording, recording
from ..models.targets import choose_parts, with_loop_as_default
from ..results.model import Figures, Timing
from .accuracy import STEP_CACHE_TOLERANCE, Limits, follow
from .generation import Generation
from .images import pixels_of
from .measuring import SHARED_GPU, Measurement, Meter
from .memory import release_unused
from .record import RecordedCall
from .recorder import add_references, make_record

_FIGURES_FILE = "figures.pickle"


class Baseline:
    """Create it while the model is eager: a backend may change or free anything."""

    main: Generation
    other: Generation
    """On inputs that a backend is never shown."""
    chosen: list[Part]
    """What the backend is to compile."""
    recordings: dict[str, Recording]
    has_found_defaults: bool
    """Whether it took a generation to see which parts are targets."""

    def __init__(self, workload: Workload, meter: Meter, shared: Path) -> None:
        self.workload, self.meter, self.warnings = workload, meter, list[str]()
        self._choice = meter.job.targets
        asked = [
            part.name for part in choose_parts(workload.parts, self._choice) if not part.default
        ]
        self._folder = shared / digest(asked)
        is_reused = self._folder.exists()
        fault = self._prepare()
        if fault and is_reused:
            shutil.rmtree(self._folder)
            fault = self._prepare()
            self.warnings.append("its eager differs from an earlier worker's; is the model seeded?")
        if fault:
            raise BenchError(f"the workload's accuracy cannot be checked: run again, eager {fault}")
        problems = self.other.record.warnings | self.main.record.warnings
        self.warnings += [f"{problem}: {cause}" for problem, cause in problems.items()]

    @property
    def examples(self) -> dict[str, list[Call]]:
        return {name: each.calls for name, each in self.recordings.items()}

    def limits(self, generation: Generation, tolerance: float | None) -> Limits:
        records = [generation.record, self.main.record, self.other.record]
        return Limits(records, self.workload.dtype, tolerance, generation.under_cache)

    def recorded(
        self, name: str, generate: Callable[[], Any], spread: bool, only_if_new: bool = False
    ) -> Generation:
        """With `only_if_new`, one that has the main generation's shapes gets no references."""
        generation = self.main.variant(generate)
        if not generation.load(self._folder / name):
            make_record(generation)
            if not only_if_new or generation.record.has_other_shapes_than(self.main.record):
                add_references(generation, spread)
            generation.save(self._folder / name)
        return generation

    def pictures(self, prompt: str | None, seed: int) -> Tensor:
        """Eager's, for a workload that makes some."""
        file = self._folder / f"pictures-{digest([prompt, seed])}"
        if not file.exists():
            output = self.workload.generate_sample(prompt, seed)
            write_bytes(file, pickle.dumps(pixels_of(self.workload, output)))
        pixels: Tensor = pickle.loads(file.read_bytes())
        return pixels

    def measure(self) -> Measurement:
        """An eager row times everything. Others take its generations, and time only the step."""
        meter, file = self.meter, self._folder / _FIGURES_FILE
        release_unused(self.workload.device)
        is_shared = file.exists() and self.workload.is_pipeline and not meter.job.is_baseline
        earlier: Figures | None = pickle.loads(file.read_bytes()) if is_shared else None
        # A step that has no time of its own cannot show drift.
        if earlier and earlier.step and earlier.step.timer != "generation":
            result = meter.time_targets(self.main, [self.workload.step], "eager ")
            _borrow(result.figures, earlier, self.workload.step)
            result.warnings += [SHARED_GPU] * meter.telemetry.has_other_processes()
            return result
        meter.phases.begin("eager warm-up")
        for _ in range(meter.job.warmup_generations - 1):
            self.workload.generate()
        names = {self.workload.step, *(part.name for part in self.chosen)}
        result = meter.measure(self.main, names, "eager ")
        write_bytes(file, pickle.dumps(result.figures))
        return result

    def _prepare(self) -> str | None:
        """Returns what is wrong if this worker's eager does not follow the record."""
        workload, phases = self.workload, self.meter.phases
        self._folder.mkdir(parents=True, exist_ok=True)
        self.main = Generation(workload, workload.generate, list(workload.parts))
        phases.begin("record")
        is_loaded = self.main.load(self._folder / "main")
        if not is_loaded:
            make_record(self.main)
        self._choose_targets()
        if not is_loaded:
            phases.begin("reference")
            add_references(self.main, spread=True)
            self.main.save(self._folder / "main")
        self.other = self.recorded("other", workload.generate_other, spread=False)
        phases.begin("capture")
        return self._capture_examples()

    def _choose_targets(self) -> None:
        workload, record, choice = self.workload, self.main.record, self._choice
        parts = with_loop_as_default(workload.parts, workload.step, record.order)
        if workload.step not in record.calls:
            spare = (p.name for p in parts if p.default and p.method == "forward")
            workload.step = next((name for name in spare if name in record.calls), workload.step)
        asked = choose_parts(parts, choice)
        for name in [workload.step, *(choice if isinstance(choice, list) else ())]:
            if name not in record.calls:
                raise BenchError(f"the workload never calls {name}; leave it out of targets")
        self.chosen = [part for part in asked if part.name in record.calls]
        self.has_found_defaults = self.chosen != choose_parts(workload.parts, choice)
        self.main.parts = [
            part
            for part in parts
            if part.name in record.calls
            and (part.default or part in asked or part.name == workload.step)
        ]
        record.keep_only([part.name for part in self.main.parts])
        self.warnings = [
            f"{part.name} is never called, so it is no target"
            for part in asked
            if part.default and part.name not in record.calls
        ]
        self.warnings += [
            f"{name} skips work in some calls, as under a step cache: it has no FLOP count, and "
            f"its calls after the first may be off eager's by a further {STEP_CACHE_TOLERANCE}"
            for name in filter(record.skips_work, record.calls)
        ]

    def _capture_examples(self) -> str | None:
        """Only the examples are computed: the first call of each shape, and the last."""
        record, pipeline = self.main.record, self.workload.pipeline
        wanted = {
            name: {call.index for call in record.first_of_each_shape(name)}
            | (set() if record.skips_work(name) else {len(calls) - 1})
            for name, calls in record.calls.items()
        }

        def is_example(name: str, call: RecordedCall) -> bool:
            return call.index in wanted[name]

        with recording({p.name: (p.module(pipeline), p.method) for p in self.chosen}) as seen:
            findings = follow(self.main, self.limits(self.main, None), is_example)
        self.recordings = seen
        return findings.fault


def _borrow(own: Figures, earlier: Figures, step: str) -> None:
    """Take an earlier worker's figures, with intervals that cover the drift since then."""
    assert own.step
    assert earlier.step
    drift = own.step.median_ms / earlier.step.median_ms

    def stretched(timing: Timing | None) -> Timing | None:
        if timing is None:
            return None
        low, high = timing.ci95_ms
        return replace(timing, ci95_ms=(low * min(drift, 1), high * max(drift, 1)))

    own.pipeline, own.outside_targets_ms = stretched(earlier.pipeline), earlier.outside_targets_ms
    own.peak_memory_bytes = earlier.peak_memory_bytes
    own.device_memory_bytes = earlier.device_memory_bytes
    for name, target in own.targets.items():
        target.in_generation = stretched(earlier.targets[name].in_generation)
        target.time = own.step if name == step else stretched(earlier.targets[name].time)
