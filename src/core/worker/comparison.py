"""A worker's job from start to end: measure eager, apply the backend, and measure again."""

import math
from pathlib import Path

import torch

from ..apply import choose_parts, make_target
from ..availability import missing_requirements
from ..capture import recording
from ..contract.backend import Backend, Target
from ..contract.workload import Part, Workload
from ..errors import BenchError, Unsupported, summarise
from ..protocol import IMAGE_FILE, Job, Outcome
from ..tensors import copied, synchronize
from ..torch_private import compiler_activity, forbid_dynamo_fallback
from .compiling import CompileClock
from .environment import describe_environment
from .images import psnr_db
from .inspection import Inspector
from .measuring import SHARED_GPU, Measurement, Meter
from .memory import release_unused
from .phases import Phases
from .subject import Subject
from .telemetry import Telemetry
from .timing import Stopwatch


def compare_with_eager(job: Job, folder: Path, phases: Phases, outcome: Outcome) -> None:
    """Fills in `outcome` as it goes, so that a failed row still says where it ran."""
    backend = _load_backend(job)
    workload_type = job.workload.load_factory()
    forbid_dynamo_fallback()

    phases.begin("build")
    device = _set_up_torch(job)
    telemetry = Telemetry(device)
    outcome.environment = describe_environment(device) | telemetry.facts()
    if telemetry.is_busy():
        outcome.warnings.append(SHARED_GPU)
    elif device.type == "cuda" and not telemetry.available:
        outcome.warnings.append("NVML cannot read this GPU: no power, and no check that it is idle")
    workload = workload_type(job.workload.load_options(), device, getattr(torch, job.dtype))
    outcome.model = workload.describe()
    synchronize(device)

    _Comparison(job, backend, workload, telemetry, phases, outcome).run(folder)


class _Comparison:
    def __init__(
        self,
        job: Job,
        backend: Backend,
        workload: Workload,
        telemetry: Telemetry,
        phases: Phases,
        outcome: Outcome,
    ) -> None:
        self._job = job
        self._backend = backend
        self._workload = workload
        self._phases = phases
        self._outcome = outcome
        self._stopwatch = Stopwatch(workload.device)

        chosen = choose_parts(workload.parts, backend.options.targets)
        step = choose_parts(workload.parts, [workload.step])
        self._subjects = self._capture(list(dict.fromkeys(step + chosen)))
        self._to_compile = [subject for subject in self._subjects if subject.part in chosen]
        self._meter = Meter(job, workload, self._subjects, self._stopwatch, telemetry, phases)
        backend.check(workload.pipeline, self._targets())
        phases.begin("reference")
        self._inspectors = {s.name: Inspector(s, workload.dtype) for s in self._subjects}

    def run(self, folder: Path) -> None:
        eager = self._measure_eager()
        result = eager if self._job.is_baseline else self._measure_backend()
        self._phases.begin("image")
        self._save_image(result, eager, folder / IMAGE_FILE)
        outcome = self._outcome
        outcome.baseline, outcome.measured = eager.figures, result.figures
        outcome.flops = eager.figures.targets[self._workload.step].flops
        outcome.warnings += result.warnings
        if result is eager:
            outcome.compile_s = 0.0
        else:
            outcome.warnings += [w if w == SHARED_GPU else f"eager: {w}" for w in eager.warnings]
        for figures in (eager.figures, result.figures):
            figures.error = figures.targets[self._workload.step].error

    def _capture(self, parts: list[Part]) -> list[Subject]:
        """Eager's first warm-up generation also yields the examples."""
        workload, pipeline = self._workload, self._workload.pipeline
        sites = {part: (part.module(pipeline), part.method) for part in parts}
        self._phases.begin("eager warm-up")
        with recording(sites) as seen:
            self._stopwatch.lap(workload.generate)
        for _ in range(self._job.warmup_generations - 1):
            self._stopwatch.lap(workload.generate)
        self._phases.begin("capture")
        with recording(sites) as unseen:
            self._stopwatch.lap(workload.generate_other)
        for part in parts:
            if not seen[part].count:
                raise BenchError(f"the workload never calls {part.name}; leave it out of targets")
        return [Subject(pipeline, part, seen[part], unseen[part]) for part in parts]

    def _targets(self) -> list[Target]:
        return [
            make_target(s.pipeline, s.part, copied(s.seen.calls), self._workload.device)
            for s in self._to_compile
        ]

    def _measure_eager(self) -> Measurement:
        release_unused(self._workload.device)
        eager = self._meter.measure("eager ")
        for name, inspector in self._inspectors.items():
            inspector.fill_in_eager(eager.figures.targets[name])
            if len(inspector.gate.inputs) < 2:
                self._outcome.warnings.append(f"{name} could be checked on only one input")
        return eager

    def _measure_backend(self) -> Measurement:
        clock = CompileClock(self._workload, self._to_compile, self._stopwatch)
        notes = self._compile(clock)
        release_unused(self._workload.device)
        self._phases.begin("warm-up")
        for _ in range(self._job.warmup_generations):
            clock.warm_up_generation()

        self._phases.begin("checks")
        eager_shares = {s.name: self._check_it_is_compiled(s.name) for s in self._to_compile}
        self._check_accuracy("before")
        self._check_side_effects()
        result = self._meter.measure()
        self._phases.begin("checks")
        self._check_accuracy("after")

        self._outcome.compile_s = clock.settle(result)
        for name, inspector in self._inspectors.items():
            figures = result.figures.targets[name]
            inspector.fill_in_compiled(figures)
            figures.compiled = name in notes and eager_shares[name] != 1
            figures.eager_share, figures.notes = eager_shares.get(name), notes.get(name, {})
        if self._job.save_to:
            Path(self._job.save_to).mkdir()
            self._backend.save(Path(self._job.save_to))
        return result

    def _compile(self, clock: CompileClock) -> dict[str, dict[str, object]]:
        """Returns only the targets' notes: a target would keep alive what the backend freed."""
        self._phases.begin("compile")
        targets, saved = self._targets(), self._job.load_from
        clock.apply(self._backend, targets, Path(saved) if saved else None)
        clock.make_first_calls()
        return {target.name: target.notes for target in targets}

    def _check_it_is_compiled(self, name: str) -> float | None:
        share = self._inspectors[name].eager_share()
        if share == 1:
            problem = f"{name} was not compiled: every layer of it ran eagerly"
            if self._backend.must_compile:
                raise BenchError(f"{problem}; is a variable such as TORCHDYNAMO_DISABLE set?")
            self._outcome.warnings.append(problem)
        return share

    def _check_accuracy(self, when: str) -> None:
        for inspector in self._inspectors.values():
            fault = inspector.check_accuracy(self._job.tolerance)
            if fault and self._outcome.status == "ok":
                self._outcome.status, self._outcome.reason = "inaccurate", f"{fault}, {when} timing"

    def _check_side_effects(self) -> None:
        precision = torch.get_float32_matmul_precision()
        if precision != self._job.matmul_precision:
            raise BenchError(
                f"the backend changed float32 matmul precision to {precision!r}, which eager did "
                "not get; set run.matmul_precision instead"
            )
        warnings = self._outcome.warnings
        if compiler_activity().cuda_graph_skips:
            warnings.append("Inductor skipped CUDA graphs; the log says why")
        for name, inspector in self._inspectors.items():
            if not inspector.gate.output_survives_next_call():
                warnings.append(f"the next call of {name} overwrites its output")

    def _save_image(self, result: Measurement, eager: Measurement, path: Path) -> None:
        image, original = self._workload.image(result.output), self._workload.image(eager.output)
        if image is None or original is None:
            return
        image.save(path, compress_level=1)
        if result is not eager and (psnr := psnr_db(image, original)) is not None:
            self._outcome.image_identical = math.isinf(psnr)
            self._outcome.psnr_db = None if math.isinf(psnr) else psnr


def _load_backend(job: Job) -> Backend:
    if missing := missing_requirements(job.requires):
        raise Unsupported(missing)
    try:
        backend_type = job.backend.load_factory()
    except ImportError as error:
        raise Unsupported(f"cannot be imported: {summarise(error)}") from error
    backend: Backend = backend_type(job.backend.load_options())
    return backend


def _set_up_torch(job: Job) -> torch.device:
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision(job.matmul_precision)
    device = torch.device(job.device)
    if device.type == "cuda":
        device = torch.device("cuda", device.index or 0)
        torch.cuda.set_device(device)  # do_bench times the current device
    return device
