"""Turn a configuration into a plan. Every mistake in it is found here, before anything runs."""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .availability import missing_requirements
from .config import Config, Variant
from .contract.specs import BackendSpec, WorkloadSpec
from .errors import BenchError, ConfigError, unknown
from .plan import Configured, Contender, Plan, device_type
from .preflight import probe
from .protocol import Gpu, Recipe
from .registry import Registry
from .store import require_unused
from .validation import merge, validate

_GIB = 2**30
_WORKLOAD_KEY = "workload"


def make_plan(config: Config, registry: Registry) -> Plan:
    run = config.run
    if run.out:
        require_unused(Path(run.out))
    # Mistakes that show without torch are reported without waiting for it.
    for name in (*config.backends, *(run.backends or ())):
        _contender(name, config, registry)
    workload = _workload(registry.workload(run.workload), config) if run.workload else None

    choices: list[str] = []
    gpu = _find_gpu(run.device)
    device = run.device or ("cuda" if gpu else "cpu")
    if workload is None:
        spec, why = default_workload(registry.workloads.values(), gpu)
        workload = _workload(spec, config)
        choices.append(f"No workload was named, so {spec.name} runs: {why}.")
    names = run.backends or _default_backends(registry, workload.spec.name, device_type(device))
    contenders = _contenders(names, config, registry)
    _run_checks(workload, contenders)
    dtype = run.dtype or (workload.spec.cuda_dtype if gpu else workload.spec.cpu_dtype)
    return Plan(run, workload, contenders, device, dtype, choices)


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


def _default_backends(registry: Registry, workload: str, device: str) -> list[str]:
    return [
        spec.name
        for spec in registry.backends.values()
        if (spec.default(workload, device) if callable(spec.default) else spec.default)
    ]


def _workload(spec: WorkloadSpec, config: Config) -> Configured[WorkloadSpec]:
    if missing := missing_requirements(spec.requires):
        raise ConfigError(f"run.workload: {spec.name} {missing}")
    return Configured(spec, _options(spec, config.workload, _WORKLOAD_KEY))


def _contenders(names: list[str], config: Config, registry: Registry) -> list[Contender]:
    with_baseline = dict.fromkeys([registry.baseline().name, *names])
    return [_contender(name, config, registry) for name in with_baseline]


def _contender(name: str, config: Config, registry: Registry) -> Contender:
    variant = config.backends.get(name, Variant())
    spec = _backend_spec(name, variant, config, registry)
    shared = {"targets": config.run.targets} if config.run.targets is not None else {}
    options = _options(spec, shared | variant.options, f"backends.{name}.options")
    python = None
    if variant.python:
        # Never resolve the link: that would leave the virtual environment.
        python = shutil.which(variant.python)
        if python is None:
            raise ConfigError(f"backends.{name}.python: no interpreter at {variant.python!r}")
    return Contender(spec, options, name, {**spec.env, **variant.env}, python)


def _backend_spec(name: str, variant: Variant, config: Config, registry: Registry) -> BackendSpec:
    backends = registry.backends
    broken = "".join(f" A plugin failed to load: {problem}." for problem in registry.problems)
    if variant.use is None and name not in backends:
        if name in config.backends:
            problem = unknown("backend", name, backends)
            raise ConfigError(f'backends.{name}: {problem} A new name needs use = "...".{broken}')
        choices = [*backends, *config.backends]
        raise ConfigError(f"run.backends: {unknown('backend', name, choices)}{broken}")
    use = variant.use or name
    if use not in backends:
        raise ConfigError(f"backends.{name}.use: {unknown('backend', use, backends)}{broken}")
    if name in backends and use != name:
        raise ConfigError(
            f"backends.{name}.use: this would show {use}'s work under the name of {name}; "
            "give the variant a name of its own"
        )
    return backends[use]


def _options(
    spec: BackendSpec | WorkloadSpec, given: Mapping[str, Any], where: str
) -> dict[str, Any]:
    kind: type[Any] = spec.options
    return asdict(validate(kind, merge(spec.defaults, given), where))


def _run_checks(workload: Configured[WorkloadSpec], contenders: list[Contender]) -> None:
    """Settings are valid or not for one torch, so each interpreter checks its own."""
    checks: dict[str | None, dict[str, Recipe]] = {}
    if workload.spec.check:
        checks[None] = {_WORKLOAD_KEY: workload.recipe(workload.spec.check)}
    for contender in contenders:
        if contender.spec.check:
            recipe = contender.recipe(contender.spec.check)
            checks.setdefault(contender.python, {})[f"backends.{contender.name}.options"] = recipe
    for python, recipes in checks.items():
        try:
            report = probe(recipes, python=python)
        except ConfigError:
            raise
        except BenchError:
            # A check that crashes costs only its own row: the worker will meet the same fault.
            continue
        if known_targets := report.answers.get(_WORKLOAD_KEY):
            _check_targets(contenders, known_targets)


def _check_targets(contenders: list[Contender], known: list[str]) -> None:
    for contender in contenders:
        chosen = contender.options["targets"]
        for target in chosen if isinstance(chosen, list) else ():
            if target not in known:
                raise ConfigError(
                    f"targets of {contender.name}: {unknown('target', target, known)}"
                )
