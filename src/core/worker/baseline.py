"""Eager's half of a job. What depends only on the case is shared by an environment's workers."""

import pickle
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..contract.backend import Call
from ..contract.workload import Part, Workload
from ..errors import BenchError
from ..files import write_bytes
from ..models.architecture import digest
from ..models.capture import Recording, recording
from ..models.offloading import anchor_forwards
from ..models.targets import choose_parts, with_loop_as_default
from .accuracy import Limits, follow
from .do_bench import load_do_bench
from .free_run import run_free
from .fresh import FreshCalls
from .generation import Generation
from .intercept import TargetCall
from .measuring import Meter
from .record import RecordedCall
from .recorder import add_references, make_record
from .requests import Request, RequestPlan, Requests, plan_requests
from .timing import Stopwatch

_MOST_VETTED = 30
_RESET_IT = "; the model keeps state between calls, so reset that as each generation begins"


class Baseline:
    """Create it while the model is eager: a backend may change or free anything."""

    requests: Requests
    main: Generation
    """On the first of the requests, so that the workload's own is still new when it is timed."""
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
        self._asked = [p for p in choose_parts(workload.parts, self._choice) if not p.default]
        self.folder = shared / digest([part.name for part in self._asked])
        for part in workload.parts:
            anchor_forwards(part.module(workload.pipeline))
        is_reused = self.folder.exists()
        fault = self._prepare()
        if fault and is_reused:
            shutil.rmtree(self.folder)
            fault = self._prepare()
            self.warnings.append("its eager differs from an earlier worker's; is the model seeded?")
        if fault:
            shutil.rmtree(self.folder)  # a later worker would blame its backend for missing it
            raise BenchError(
                f"the workload's accuracy cannot be checked: when eager runs again, {fault}"
                + _RESET_IT * bool(self.main.record.stateful)
            )
        problems = self.other.record.warnings | self.main.record.warnings
        self.warnings += [f"{problem}: {cause}" for problem, cause in problems.items()]

    @property
    def examples(self) -> dict[str, list[Call]]:
        return {name: each.calls for name, each in self.recordings.items()}

    def limits(self, generation: Generation, tolerance: float | None) -> Limits:
        records = [generation.record, self.main.record, self.other.record]
        return Limits(records, self.workload.dtype, tolerance, generation.under_cache)

    def recorded(self, name: str, generate: Callable[[], Any], spread: bool) -> Generation:
        generation = self.main.variant(generate)
        if not generation.load(self.folder / name):
            make_record(generation)
            add_references(generation, spread, self.main.record)
            generation.save(self.folder / name)
        return generation

    @property
    def own_media(self) -> Path:
        """Of the workload's own generation. An eager row fills it as it is timed."""
        return self.folder / "media"

    def keep_own_media(self) -> None:
        self._keep_media(self.own_media, self.workload.generate)

    def sample(self, prompt: str | None, seed: int) -> Path:
        """The file of eager's `Media` for them."""
        file = self.folder / f"media-{digest([prompt, seed])}"
        self._keep_media(file, partial(self.workload.generate_sample, prompt, seed))
        return file

    def eager_step_ms(self) -> float | None:
        """Taken alike in every worker, so that it shows how the machine drifts between them."""
        workload, paces = self.workload, []
        self.meter.phases.begin("drift")
        if workload.device.type == "cuda":
            load_do_bench()  # it builds Triton's driver, which is no backend's compile time

        def visit(call: TargetCall, _: RecordedCall) -> None:
            work = FreshCalls(call.function, call.inputs)
            paces.append(Stopwatch(workload.device, prepare=work.prepare).pace_ms(work))

        if self.main.can_repeat(workload.step):
            self.main.replay(visit, self.main.timed_calls([workload.step]))
        return paces[0] if paces else None

    def _keep_media(self, file: Path, request: Request) -> None:
        if not file.exists():
            run_free(self.main, request).media(self.workload).store(file)

    def _prepare(self) -> str | None:
        """Returns what is wrong if this worker's eager does not follow the record."""
        workload, phases = self.workload, self.meter.phases
        self.folder.mkdir(parents=True, exist_ok=True)
        phases.begin("record")
        self.requests = Requests(workload, self._request_plan())
        self.main = Generation(workload, self.requests.next(), list(workload.parts))
        is_loaded = self.main.load(self.folder / "main")
        if not is_loaded:
            make_record(self.main)
        self._choose_targets()
        if not is_loaded:
            phases.begin("reference")
            add_references(self.main, spread=True)
            self.main.save(self.folder / "main")
        self.other = self.recorded("other", workload.generate_other, spread=False)
        # Only a lone last call, as in the other generation, misses what the first one leaves.
        if self.other.record.stateful - self.main.record.stateful:
            self.main.record.take_state_from(self.other.record)
            self.main.save(self.folder / "main")
        phases.begin("capture")
        return self._capture_examples()

    def _request_plan(self) -> RequestPlan:
        workload, job = self.workload, self.meter.job
        timed = job.generations or min(job.samples or _MOST_VETTED, _MOST_VETTED)
        wanted = job.warmup_generations + timed
        if not (file := self.folder / f"requests-{wanted}").exists():
            parts = [
                part
                for part in workload.parts
                if part.default or part in self._asked or part.name == workload.step
            ]
            write_bytes(file, pickle.dumps(plan_requests(workload, parts, wanted)))
        plan: RequestPlan = pickle.loads(file.read_bytes())
        return plan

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

    def _capture_examples(self) -> str | None:
        """Only the examples are computed: the first call of each shape, and the last."""
        record, pipeline = self.main.record, self.workload.pipeline
        wanted = {
            name: {call.index for call in record.first_of_each_shape(name)}
            | (set() if name in record.stateful else {len(calls) - 1})
            for name, calls in record.calls.items()
        }

        def is_example(name: str, call: RecordedCall) -> bool:
            return call.index in wanted[name]

        with recording({p.name: (p.module(pipeline), p.method) for p in self.chosen}) as seen:
            findings = follow(self.main, self.limits(self.main, None), is_example)
        self.recordings = seen
        return findings.fault
