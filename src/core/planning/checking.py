"""Run the plugins' own checks of their options, each in the interpreter that will use them."""

from collections.abc import Iterable, Sequence

from ..errors import BenchError, ConfigError, unknown
from ..processes.preflight import probe
from ..protocol import Check
from .plan import BackendConfig, Case


def check_in_this_environment(cases: Sequence[Case], backends: Sequence[BackendConfig]) -> None:
    """Workloads go first, since a backend's options may name functions of theirs."""
    workloads = [case.workload for case in cases if case.workload.spec.check]
    checks = [Check("workload", workload.recipe(workload.spec.check)) for workload in workloads]
    answers = _run(checks + _of_backends(c for c in backends if not c.may_run_elsewhere), None)
    asked = {
        (target, backend.name): None
        for backend in backends
        if isinstance(backend.stack.targets, list)
        for target in backend.stack.targets
    }
    for known in {tuple(answer) for answer in answers[: len(checks)] if answer}:
        for target, name in asked:
            if target not in known:
                raise ConfigError(f"targets of {name}: {unknown('target', target, known)}")


def check_in_other_environments(backends: Sequence[BackendConfig]) -> None:
    """Settings are valid or not for one torch, so each interpreter checks its own."""
    for python in dict.fromkeys(c.python for c in backends if c.python):
        _run(_of_backends(c for c in backends if c.python == python), python)


def _of_backends(backends: Iterable[BackendConfig]) -> list[Check]:
    # Once merged, a swept option cannot be told from one that is given.
    return [
        Check(f"backends.{c.name}" + ".options" * (not c.swept), stage.recipe(stage.spec.check))
        for c in backends
        for stage in c.stack.stages
        if stage.spec.check
    ]


def _run(checks: list[Check], python: str | None) -> list[list[str] | None]:
    try:
        return probe(checks, python=python).answers if checks else []
    except ConfigError:
        raise
    except BenchError:
        return []  # a check that crashes costs only its row: the worker will meet the same fault
