"""Give each backend the interpreter that it needs, or the reason why there is none."""

import shlex
from dataclasses import replace

from ..contract.requirements import Requirement
from ..contract.specs import Environment
from ..environments.cache import stored
from ..environments.installer import InstallError
from ..environments.request import EnvironmentRequest, declared_environment, derived_environment
from ..errors import BenchError
from ..processes.preflight import probe
from ..progress import OnProgress, Progress
from ..protocol import Check, FactoryRef
from ..registry import Registry
from .availability import missing_requirements
from .plan import BackendConfig


def environment_request(backend: BackendConfig, registry: Registry) -> EnvironmentRequest | None:
    """None if the current interpreter, or one that the user named, will do."""
    if backend.python:
        return None
    declared, version, packages = (
        backend.stack.environment,
        backend.python_version,
        backend.packages,
    )
    if declared and (version or packages or not _works_here(declared)):
        owner = next(spec.name for spec in backend.stack.specs if spec.environment)
        return declared_environment(owner, declared, version, packages)
    if not (version or packages):
        return None
    specs = [*backend.stack.specs, *registry.workloads.values()]
    modules = (Requirement.parse(each).package for spec in specs for each in spec.requires)
    return derived_environment(version, packages, modules)


def provision(
    backend: BackendConfig,
    registry: Registry,
    on_progress: OnProgress,
    *,
    install: bool = True,
    dry_run: bool = False,
) -> BackendConfig:
    request = environment_request(backend, registry)
    if request is None:
        return backend
    environment, name = stored(request), backend.name
    if not environment.is_ready:
        if not install:
            command = f"bench-backends env create {shlex.quote(name)}"
            return replace(backend, unavailable=f"its environment is not built; run `{command}`")
        if dry_run:
            on_progress(Progress(backend=name, message="Its environment would be built first"))
            return backend
        try:
            environment.build(
                request,
                say=lambda text: on_progress(Progress(backend=name, message=text)),
                show=lambda text: on_progress(Progress(backend=name, phase=text)),
            )
        except InstallError as error:
            on_progress(Progress(backend=name, status="unavailable"))
            return replace(backend, unavailable=f"its environment could not be built: {error}")
        on_progress(Progress(backend=name, status="installed"))
    return replace(backend, python=str(environment.python), pins=tuple(environment.pins))


def _works_here(declared: Environment) -> bool:
    modules = declared.unless_importable
    if not modules or missing_requirements(modules):
        return False
    # Installed is not enough: under the wrong torch, a binary package fails on import.
    check = FactoryRef(
        "bench_backends.core.worker.probe:import_all", "builtins:dict", {"names": modules}
    )
    try:
        return probe([Check("imports", check)]).answers == [[]]
    except BenchError:
        return False
