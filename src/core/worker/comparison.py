"""A worker's job from start to end: measure eager, apply the backend, and measure again."""

import math
from pathlib import Path

import torch

from ..apply import choose_parts
from ..availability import missing_requirements
from ..capture import recording
from ..contract.workload import Part, Workload
from ..errors import BenchError, Unsupported
from ..protocol import IMAGE_FILE, Job, Outcome
from ..tensors import synchronize
from ..torch_private import forbid_dynamo_fallback
from .environment import describe_environment
from .images import psnr_db
from .inspection import Inspector
from .measuring import SHARED_GPU, Measurement, Meter
from .memory import release_unused
from .phases import Phases
from .subject import Subject
from .telemetry import Telemetry
from .timing import Stopwatch
from .trial import Trial

_UNLIKE_DB = 15


def compare_with_eager(job: Job, folder: Path, phases: Phases, outcome: Outcome) -> None:
    """Fills in `outcome` as it goes, so that a failed row still says where it ran."""
    if missing := missing_requirements(job.requires):
        raise Unsupported(missing)
    workload_type = job.workload.load_factory()
    forbid_dynamo_fallback()

    phases.begin("build")
    device = _set_up_torch(job)
    telemetry = _look_at_machine(device, outcome)
    workload = workload_type(job.workload.load_options(), device, getattr(torch, job.dtype))
    outcome.model = workload.describe()
    synchronize(device)

    chosen = choose_parts(workload.parts, job.backend.load_options().targets)
    parts = list(dict.fromkeys(choose_parts(workload.parts, [workload.step]) + chosen))
    subjects = _capture(workload, parts, job.warmup_generations, phases)
    phases.begin("reference")
    inspectors = [Inspector(subject, workload.dtype) for subject in subjects]
    meter = Meter(job, workload, subjects, Stopwatch(device), telemetry, phases)
    eager = _measure_eager(meter, inspectors, outcome)

    if job.is_baseline:
        result, outcome.compile_s = eager, 0.0
    else:
        outcome.warnings += [w if w == SHARED_GPU else f"eager: {w}" for w in eager.warnings]
        result = Trial(meter, inspectors, chosen, outcome).run()
    phases.begin("image")
    _save_image(workload, result, eager, folder / IMAGE_FILE, outcome)

    outcome.baseline, outcome.measured = eager.figures, result.figures
    outcome.flops = eager.figures.targets[workload.step].flops
    outcome.warnings += result.warnings
    for figures in (eager.figures, result.figures):
        figures.error = figures.targets[workload.step].error


def _set_up_torch(job: Job) -> torch.device:
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision(job.matmul_precision)
    device = torch.device(job.device)
    if device.type == "cuda":
        device = torch.device("cuda", device.index or 0)
        torch.cuda.set_device(device)  # do_bench times the current device
    return device


def _look_at_machine(device: torch.device, outcome: Outcome) -> Telemetry:
    telemetry = Telemetry(device)
    outcome.environment = describe_environment(device) | telemetry.facts()
    if telemetry.is_busy():
        outcome.warnings.append(SHARED_GPU)
    elif device.type == "cuda" and not telemetry.available:
        outcome.warnings.append("NVML cannot read this GPU: no power, and no check that it is idle")
    return telemetry


def _capture(
    workload: Workload, parts: list[Part], warmup_generations: int, phases: Phases
) -> list[Subject]:
    """Eager's first warm-up generation also yields the examples."""
    sites = {part: (part.module(workload.pipeline), part.method) for part in parts}
    stopwatch = Stopwatch(workload.device)
    phases.begin("eager warm-up")
    with recording(sites) as seen:
        stopwatch.lap(workload.generate)
    stopwatch.lap(workload.generate, calls=warmup_generations - 1)
    phases.begin("capture")
    with recording(sites) as unseen:
        stopwatch.lap(workload.generate_other)
    for part in parts:
        if not seen[part].count:
            raise BenchError(f"the workload never calls {part.name}; leave it out of targets")
    return [Subject(workload.pipeline, part, seen[part], unseen[part]) for part in parts]


def _measure_eager(meter: Meter, inspectors: list[Inspector], outcome: Outcome) -> Measurement:
    release_unused(meter.workload.device)
    eager = meter.measure("eager ")
    for inspector in inspectors:
        inspector.fill_in_eager(eager.figures.targets[inspector.name])
        if len(inspector.gate.inputs) < 2:
            outcome.warnings.append(f"{inspector.name} could be checked on only one input")
    return eager


def _save_image(
    workload: Workload, result: Measurement, eager: Measurement, path: Path, outcome: Outcome
) -> None:
    image, original = workload.image(result.output), workload.image(eager.output)
    if image is None or original is None:
        return
    image.save(path, compress_level=1)
    if result is not eager and (psnr := psnr_db(image, original)) is not None:
        outcome.image_identical = math.isinf(psnr)
        outcome.psnr_db = None if math.isinf(psnr) else psnr
        if psnr < _UNLIKE_DB:
            outcome.warnings.append("its image is nothing like eager's; look at both")
