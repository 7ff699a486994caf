"""Turn a configuration into a plan. Every mistake in it is found here, before anything runs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from .availability import missing_requirements
from .config import Config
from .contenders import checked_options, make_contender
from .contract.specs import WorkloadSpec
from .environments.provision import provision
from .errors import BenchError, ConfigError, unknown
from .plan import Configured, Contender, Plan, device_type
from .preflight import probe
from .progress import OnProgress, Progress
from .protocol import Gpu, Recipe
from .registry import Registry
from .store import require_unused

_GIB = 2**30
_WORKLOAD_KEY = "workload"


def make_plan(config: Config, registry: Registry, on_progress: OnProgress) -> Plan:
    """Also builds the environments that the plan needs, once all else is known to be right."""
    run = config.run
    if run.out:
        require_unused(Path(run.out))
    # Mistakes that show without torch are reported without waiting for it.
    for name in (*config.backends, *(run.backends or ())):
        make_contender(name, config, registry)
    workload = _workload(registry.workload(run.workload), config) if run.workload else None

    gpu = _find_gpu(run.device)
    device = run.device or ("cuda" if gpu else "cpu")
    if workload is None:
        spec, why = default_workload(registry.workloads.values(), gpu)
        workload = _workload(spec, config)
        on_progress(Progress(message=f"No workload was named, so {spec.name} runs: {why}."))
    names = run.backends or _default_backends(registry, workload.spec.name, device, on_progress)
    contenders = [
        _refused_if_unfit(make_contender(name, config, registry), device)
        for name in dict.fromkeys([registry.baseline().name, *names])
    ]

    _check_in_this_environment(workload, contenders)
    contenders = [
        c if c.unavailable else provision(c, registry, run.install, on_progress) for c in contenders
    ]
    for python in dict.fromkeys(c.python for c in contenders if c.python):
        _run_checks(_backend_checks(c for c in contenders if c.python == python), python)
    dtype = run.dtype or (workload.spec.cuda_dtype if gpu else workload.spec.cpu_dtype)
    return Plan(run, workload, contenders, device, dtype)


def default_workload(specs: Iterable[WorkloadSpec], gpu: Gpu | None) -> tuple[WorkloadSpec, str]:
    """The preferred workload that fits, and the reason for it."""
    candidates = [spec for spec in specs if spec.default_priority is not None]
    candidates.sort(key=lambda spec: spec.default_priority or 0, reverse=True)
    free_gib = gpu.free_bytes / _GIB if gpu else 0
    found = f"{gpu.name} has {free_gib:.0f} GiB free" if gpu else "this run has no GPU"
    for spec in candidates:
        if spec.gpu_memory_gib <= free_gib:
            first = candidates[0]
            need = f"needs {first.gpu_memory_gib:g} GiB of GPU memory"
            return spec, f"{'it' if spec is first else first.name} {need}, and {found}"
    raise ConfigError("no default workload fits this machine; name one with --workload")


def _find_gpu(device: str | None) -> Gpu | None:
    if device == "cpu":
        return None
    gpu = probe({}, device=device or "cuda").gpu
    if device and not gpu:
        raise ConfigError(f"run.device: torch finds no GPU at {device!r}; try --device cpu")
    return gpu


def _default_backends(
    registry: Registry, workload: str, device: str, on_progress: OnProgress
) -> list[str]:
    names, kind = [], device_type(device)
    for spec in registry.backends.values():
        if spec.default(workload, kind) if callable(spec.default) else spec.default:
            if obstacle := spec.obstacle and spec.obstacle(kind):
                on_progress(Progress(message=f"{spec.name} is left out: it {obstacle}."))
            else:
                names.append(spec.name)
    return names


def _workload(spec: WorkloadSpec, config: Config) -> Configured[WorkloadSpec]:
    if missing := missing_requirements(spec.requires):
        raise ConfigError(f"run.workload: {spec.name} {missing}")
    options = checked_options(spec, config.workload, _WORKLOAD_KEY)
    for height, width in config.run.further_sizes:
        if not spec.resizable:
            raise ConfigError(f"run.resolutions: {spec.name} is built for one resolution")
        if (height, width) == (options["height"], options["width"]):
            raise ConfigError(f"run.resolutions: {width}x{height} is the workload's own")
        checked_options(spec, options | {"height": height, "width": width}, "run.resolutions")
    return Configured(spec, options)


def _refused_if_unfit(contender: Contender, device: str) -> Contender:
    spec, kind = contender.spec, device_type(device)
    if kind not in spec.devices:
        reason = f"runs only on {' or '.join(spec.devices)}, not on {device}"
        return replace(contender, unavailable=reason)
    # A variant's own variables may supply what this process lacks.
    if spec.obstacle and not contender.variant.env:
        return replace(contender, unavailable=spec.obstacle(kind))
    return contender


def _check_in_this_environment(
    workload: Configured[WorkloadSpec], contenders: Sequence[Contender]
) -> None:
    checks = _backend_checks(c for c in contenders if not c.may_run_elsewhere)
    if workload.spec.check:
        checks[_WORKLOAD_KEY] = workload.recipe(workload.spec.check)
    known = _run_checks(checks, None).get(_WORKLOAD_KEY)
    for contender in contenders:
        chosen = contender.options["targets"]
        for target in chosen if known and isinstance(chosen, list) else ():
            if known and target not in known:
                problem = unknown("target", target, known)
                raise ConfigError(f"targets of {contender.name}: {problem}")


def _backend_checks(contenders: Iterable[Contender]) -> dict[str, Recipe]:
    return {
        f"backends.{c.name}.options": c.recipe(c.spec.check) for c in contenders if c.spec.check
    }


def _run_checks(checks: dict[str, Recipe], python: str | None) -> dict[str, list[str] | None]:
    """Settings are valid or not for one torch, so each interpreter checks its own."""
    try:
        return probe(checks, python=python).answers if checks else {}
    except ConfigError:
        raise
    except BenchError:
        return {}  # a check that crashes costs only its row: the worker will meet the same fault
