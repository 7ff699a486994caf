"""A worker's job from start to end: record eager, apply the backend, check it and measure it."""

import math
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..errors import BenchError, Unsupported, summarise
from ..models.precision import matmul_precision
from ..models.tensors import synchronize
from ..models.torch_private import compiler_activity, forbid_dynamo_fallback
from ..planning.availability import missing_requirements
from ..protocol import Job, Outcome
from ..results.figures import Diagnosis, Figures
from .accuracy import Findings, follow
from .baseline import Baseline
from .calibration import calibrate
from .compiling import RECOMPILE_LIMIT, Compilation, hit_recompile_limit
from .diagnosis import CompilerLog, strict_fault
from .environment import describe_environment
from .measuring import SHARED_GPU, Measurement, Meter
from .media import NOT_FINITE
from .memory import release_unused
from .new_shapes import NewShapes
from .phases import Phases
from .profiling import take_profile
from .quality import QualityCheck
from .record import worst_eager_error
from .saving import Saver
from .surroundings import SurroundingsCheck
from .telemetry import Telemetry


def run_benchmark(job: Job, folder: Path, phases: Phases, outcome: Outcome) -> None:
    """Fills in `outcome` as it goes, so that a failed row still says where it ran."""
    if missing := missing_requirements(job.requires):
        raise Unsupported(missing)
    workload_type = job.workload.load_factory()
    forbid_dynamo_fallback()

    phases.begin("build")
    device = _set_up_torch(job)
    meter = Meter(job, _look_at_machine(device, outcome), phases)
    workload = workload_type(job.workload.load_options(), device, getattr(torch, job.dtype))
    outcome.model = workload.describe() | (
        {"random_weights": True} if workload.has_random_weights else {}
    )
    synchronize(device)
    if (precision := matmul_precision()) != job.matmul_precision:
        outcome.warnings.append(f"the workload sets float32 matmul precision to {precision!r}")

    saver = Saver(workload, job.targets) if job.save and not job.is_baseline else None
    baseline = Baseline(workload, meter, Path(job.records or tempfile.mkdtemp()))
    new_shapes, quality = NewShapes(baseline), QualityCheck(baseline)
    surroundings = SurroundingsCheck(baseline)
    outcome.warnings += baseline.warnings
    outcome.eager_step_ms = baseline.eager_step_ms()
    if compiler_activity().graphs:
        outcome.warnings.append("the workload itself uses torch.compile, so eager is not all eager")

    if job.is_baseline:
        media = baseline.own_media
        result = _measure_eager(baseline, media)
        outcome.compile_s, outcome.diagnosis = 0.0, Diagnosis(graphs=compiler_activity().graphs)
    else:
        media, compilation = Path(tempfile.mkdtemp(), "media"), Compilation(baseline)
        with _diagnosing(compilation, job, outcome):
            result = _measure_backend(baseline, compilation, media, outcome)
            outcome.reject("inaccurate", surroundings.fault())
    if not result.is_finite:
        outcome.reject("inaccurate", f"{NOT_FINITE}, in a timed generation")
    phases.begin("image")
    quality.report_own(media, outcome, folder)
    if saver and outcome.status == "ok":
        phases.begin("save")
        with _optional("it cannot be exported", outcome):
            saver.save(compilation.backend, compilation.compiled, baseline.examples, folder)
    if job.profile:
        phases.begin("profile")
        with _optional("it could not be profiled", outcome):
            outcome.profile = take_profile(baseline.main, job.generations or 1, folder)
    quality.report_samples(media, outcome, folder)
    new_shapes.report(result.figures, outcome)
    for request in job.calibrations:
        with _optional(f"{request.name} could not be fitted to this model", outcome):
            outcome.calibrated[request.name] = calibrate(baseline, request, result.figures)

    outcome.measured, step = result.figures, result.figures.targets[workload.step]
    outcome.measured.error = step.error
    if not baseline.main.skipping_targets:
        outcome.flops = step.flops
        if workload.is_pipeline:
            outcome.pipeline_flops = baseline.main.record.total_flops()
    outcome.warnings += result.warnings


def _set_up_torch(job: Job) -> torch.device:
    torch.set_grad_enabled(False)
    if matmul_precision() != job.matmul_precision:  # setting it masks a model's `fp32_precision`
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


def _measure_eager(baseline: Baseline, media: Path) -> Measurement:
    meter, workload, requests = baseline.meter, baseline.workload, baseline.requests
    meter.phases.begin("warm-up")
    release_unused(workload.device)
    for _ in range(meter.job.warmup_generations - 1):
        requests.next()()
    names = {workload.step, *(part.name for part in baseline.chosen)}
    result = meter.measure(baseline.main, names, requests, media)
    _describe_targets(baseline, result.figures)
    _add_eager_errors(baseline, result.figures)
    return result


def _measure_backend(
    baseline: Baseline, compilation: Compilation, media: Path, outcome: Outcome
) -> Measurement:
    meter, workload, main = baseline.meter, baseline.workload, baseline.main
    precision, tolerance = matmul_precision(), meter.job.tolerance
    release_unused(workload.device)
    meter.phases.begin("compile")
    before = compilation.compile(baseline.examples, baseline.limits(main, tolerance))
    outcome.reject("inaccurate", before.fault)
    with compilation.backend.settings():
        if (changed := matmul_precision()) != precision:
            raise BenchError(
                f"the backend changed float32 matmul precision to {changed!r}, which eager did "
                "not get; set run.matmul_precision instead"
            )
    has_own_allocator = any(each.has_own_allocator for each in compilation.backend.stages.values())
    release_unused(workload.device, has_own_allocator)
    meter.phases.begin("warm-up")
    compilation.warm_up()
    compiled = [part.name for part in compilation.compiled]
    names = {workload.step, *compiled}
    result = meter.measure(main, names, baseline.requests, media, has_own_allocator)

    meter.phases.begin("checks")
    # A new shape would cost a recompile that the timed generation never pays.
    is_familiar = main.record.has_signature
    after = follow(baseline.other, baseline.limits(baseline.other, tolerance), is_familiar)
    outcome.reject("inaccurate", after.fault and f"{after.fault}, on other inputs after timing")

    outcome.compile_s = compilation.total_s(result)
    outcome.needs_example = compilation.needs_example
    outcome.skipped_share = compilation.skipped_share
    if compilation.skipped_share == 0:
        is_cache = "cache" in compilation.backend.stages
        outcome.warnings.append(
            "its cache skipped nothing; try more steps, or options that skip more"
            if is_cache
            else "it skipped nothing; its options may keep every step or layer whole"
        )
    _describe_targets(baseline, result.figures)
    _add_errors(result.figures, before, after)
    for name, target in result.figures.targets.items():
        target.left_eager = compilation.left_eager.get(name)
        if name in compiled:
            target.eager_share = compilation.eager_shares.get(name)
            target.compiled = name in compilation.backend.layers and target.eager_share != 1
            target.notes = compilation.notes[name]
            if not after.checked[name]:
                outcome.warnings.append(f"{name} could not be checked on a second set of inputs")
    outcome.warnings += compilation.warnings
    outcome.warnings += [f"{k} is left eager: {why}" for k, why in compilation.left_eager.items()]
    return result


@contextmanager
def _diagnosing(compilation: Compilation, job: Job, outcome: Outcome) -> Iterator[None]:
    log = CompilerLog(lambda: compilation.is_in_first_call)
    try:
        yield
    except Exception as error:
        if not hit_recompile_limit(error):
            raise
        raise BenchError(
            f"{RECOMPILE_LIMIT}; remove the cause in the diagnosis, or raise Dynamo's "
            "recompile_limit"
        ) from error
    finally:  # it is of most use when the row fails
        diagnosis = outcome.diagnosis = log.diagnose()
    uncompiled = [name for name, share in compilation.eager_shares.items() if share == 1]
    diagnosis.eager_targets = [*uncompiled, *compilation.left_eager]
    graphs = (diagnosis.graphs or 0) + compilation.graphs
    is_all_eager = "compiler" not in job.stages or len(uncompiled) == len(compilation.compiled)
    diagnosis.graphs = graphs if graphs or is_all_eager else None
    if diagnosis.cuda_graph_skips:
        outcome.warnings.append("CUDA graphs were asked for and skipped")
    if job.strict:
        outcome.reject("failed", strict_fault(diagnosis))


def _describe_targets(baseline: Baseline, figures: Figures) -> None:
    record = baseline.main.record
    for name, target in figures.targets.items():
        target.flops = None if name in baseline.main.skipping_targets else record.timed_flops(name)
        target.calls_per_generation = len(record.calls[name])
        target.inputs = record.timed_call(name).arguments


def _add_eager_errors(baseline: Baseline, figures: Figures) -> None:
    records = (baseline.main.record, baseline.other.record)
    for name, target in figures.targets.items():
        calls = [call for record in records for call in record.calls.get(name, ())]
        target.error = worst_eager_error(calls)
        target.inputs_checked = sum(bool(call.reference) for call in calls)


def _add_errors(figures: Figures, *findings: Findings) -> None:
    for name, target in figures.targets.items():
        target.inputs_checked = sum(each.checked[name] for each in findings)
        if errors := [each.errors[name] for each in findings if name in each.errors]:
            error, target.error_limit = max(errors)
            target.error = error if math.isfinite(error) else None


@contextmanager
def _optional(problem: str, outcome: Outcome) -> Iterator[None]:
    """For work after the timing, without which the figures still stand."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        outcome.warnings.append(f"{problem}: {summarise(error)}")
