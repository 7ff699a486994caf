"""A worker's job from start to end: measure eager, apply the backend, and measure again."""

import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..contract.workload import Workload
from ..errors import Unsupported, summarise
from ..models.apply import choose_parts
from ..models.tensors import synchronize
from ..models.torch_private import compiler_activity, forbid_dynamo_fallback
from ..planning.availability import missing_requirements
from ..protocol import IMAGE_FILE, Job, Outcome
from ..results.model import Diagnosis
from .capturing import capture
from .environment import describe_environment
from .images import psnr_db
from .inspection import Inspector
from .measuring import SHARED_GPU, Measurement, Meter
from .memory import release_unused
from .phases import Phases
from .profiling import take_profile
from .resizing import Resolution, first_fault
from .saving import Saver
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
    saver = Saver(workload, chosen) if job.save else None
    subjects = capture(job, workload, chosen, phases, outcome)
    phases.begin("reference")
    inspectors = [Inspector(subject, workload.dtype) for subject in subjects]
    meter = Meter(job, workload, subjects, Stopwatch(device), telemetry, phases)
    resolutions = []
    for height, width in job.resolutions:
        phases.begin("eager resolutions")
        resolutions.append(Resolution(meter, height, width))
    eager = _measure_eager(meter, inspectors, outcome)  # with as much in memory as the backend

    if job.is_baseline:
        result, outcome.compile_s = eager, 0.0
        outcome.diagnosis = Diagnosis(graphs=compiler_activity().graphs)
    else:
        outcome.warnings += [w if w == SHARED_GPU else f"eager: {w}" for w in eager.warnings]
        trial = Trial(meter, inspectors, chosen, outcome)
        result = trial.run()
        if saver and outcome.status == "ok":
            phases.begin("save")
            with _optional("it cannot be exported", outcome):
                saver.save(trial.backend, subjects, folder)
    phases.begin("image")
    _save_image(workload, result, eager, folder / IMAGE_FILE, outcome)
    if job.profile:
        phases.begin("profile")
        with _optional("it could not be profiled", outcome):
            outcome.profile = take_profile(meter, folder)
    for resolution in resolutions:  # last, since a new shape may change the compiled code
        phases.begin("resolutions")
        outcome.resizes.append(resolution.outcome())
    outcome.reject("inaccurate", first_fault(outcome.resizes))

    outcome.baseline, outcome.measured = eager.figures, result.figures
    outcome.flops = eager.figures.targets[workload.step].flops
    outcome.warnings += result.warnings
    for figures in (eager.figures, result.figures):
        figures.error = figures.targets[workload.step].error


def _set_up_torch(job: Job) -> torch.device:
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision(job.matmul_precision)
    return torch.device("cuda", 0) if job.device == "cuda" else torch.device(job.device)


def _look_at_machine(device: torch.device, outcome: Outcome) -> Telemetry:
    telemetry = Telemetry(device)
    outcome.environment = describe_environment(device) | telemetry.facts()
    if telemetry.is_busy():
        outcome.warnings.append(SHARED_GPU)
    elif device.type == "cuda" and not telemetry.available:
        outcome.warnings.append("NVML cannot read this GPU: no power, and no check that it is idle")
    return telemetry


def _measure_eager(meter: Meter, inspectors: list[Inspector], outcome: Outcome) -> Measurement:
    release_unused(meter.workload.device)
    eager = meter.measure("eager ")
    for inspector in inspectors:
        inspector.fill_in_eager(eager.figures.targets[inspector.name])
        if len(inspector.gate.inputs) < 2:
            outcome.warnings.append(f"{inspector.name} could be checked on only one input")
    if compiler_activity().graphs:
        outcome.warnings.append("the workload itself uses torch.compile, so eager is not all eager")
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


@contextmanager
def _optional(problem: str, outcome: Outcome) -> Iterator[None]:
    """For work after the timing, without which the figures still stand."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        outcome.warnings.append(f"{problem}: {summarise(error)}")
