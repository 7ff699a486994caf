"""Give each backend the interpreter that it needs, or the reason why there is none."""

import shlex
from dataclasses import replace

from ..contract.specs import Environment
from ..errors import BenchError
from ..planning.availability import missing_requirements
from ..planning.plan import Contender
from ..processes.preflight import probe
from ..progress import OnProgress, Progress
from ..protocol import Check, Recipe
from ..registry import Registry
from .cache import stored
from .installer import InstallError
from .request import EnvironmentRequest, declared_environment, derived_environment


def environment_request(contender: Contender, registry: Registry) -> EnvironmentRequest | None:
    """None if the current interpreter, or one that the user named, will do."""
    if contender.python:
        return None
    declared, version, packages = (
        contender.stack.environment,
        contender.python_version,
        contender.packages,
    )
    if declared and (version or packages or not _works_here(declared)):
        owner = next(spec.name for spec in contender.stack.specs if spec.environment)
        return declared_environment(owner, declared, version, packages)
    if not (version or packages):
        return None
    specs = [*contender.stack.specs, *registry.workloads.values()]
    return derived_environment(version, packages, (m for spec in specs for m in spec.requires))


def provision(
    contender: Contender,
    registry: Registry,
    on_progress: OnProgress,
    *,
    install: bool = True,
    dry_run: bool = False,
) -> Contender:
    request = environment_request(contender, registry)
    if request is None:
        return contender
    environment, name = stored(request), contender.name
    if not environment.is_ready:
        if not install:
            command = f"bench-backends env create {shlex.quote(name)}"
            return replace(contender, unavailable=f"its environment is not built; run `{command}`")
        if dry_run:
            on_progress(Progress(backend=name, message="Its environment would be built first"))
            return contender
        try:
            environment.build(
                request,
                say=lambda text: on_progress(Progress(backend=name, message=text)),
                show=lambda text: on_progress(Progress(backend=name, phase=text)),
            )
        except InstallError as error:
            on_progress(Progress(backend=name, status="unavailable"))
            return replace(contender, unavailable=f"its environment could not be built: {error}")
        on_progress(Progress(backend=name, status="installed"))
    return replace(contender, python=str(environment.python), pins=tuple(environment.pins))


def _works_here(declared: Environment) -> bool:
    modules = declared.unless_importable
    if not modules or missing_requirements(modules):
        return False
    # Installed is not enough: under the wrong torch, a binary package fails on import.
    check = Recipe(
        "bench_backends.core.worker.probe:import_all", "builtins:dict", {"names": modules}
    )
    try:
        return probe([Check("imports", check)]).answers != [None]
    except BenchError:
        return False
