"""Run the plugins' own checks of their options, each in the interpreter that will use them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..config.validation import MOST_SUSPECTS, leaves
from ..errors import BenchError, ConfigError, Key, unknown
from ..processes.preflight import probe
from ..protocol import Check, ProbeReport
from .availability import missing_requirements
from .configured import Configured, configure
from .plan import BackendConfig, Case


class _Checked(NamedTuple):
    table: Key
    plugin: Configured[Any]


def check_in_this_environment(cases: Sequence[Case], backends: Sequence[BackendConfig]) -> None:
    """Workloads go first, since a backend's options may name functions of theirs."""
    workloads = [_Checked(("workload",), c.workload) for c in cases if c.workload.spec.check]
    here = (b for b in backends if not b.may_run_elsewhere)
    # A check may need what its backend needs, and a crash would skip those after it.
    runnable = (b for b in here if not missing_requirements(b.stack.requires))
    answers = _run(workloads + _of_backends(runnable), None)
    for known in {tuple(answer) for answer in answers[: len(workloads)] if answer}:
        for backend in backends:
            targets = backend.stack.targets
            for target in targets if isinstance(targets, list) else ():
                if target not in known:
                    problem = f"targets of {backend.name}: {unknown('target', target, known)}"
                    raise ConfigError(problem, key=backend.stack.targets_key)


def check_in_other_environments(backends: Sequence[BackendConfig]) -> None:
    """Settings are valid or not for one torch, so each interpreter checks its own."""
    for python in dict.fromkeys(b.python for b in backends if b.python):
        _run(_of_backends(b for b in backends if b.python == python), python)


def _of_backends(backends: Iterable[BackendConfig]) -> list[_Checked]:
    return [
        _Checked(_table_of(b) if stage.given else ("run", "backends"), stage)
        for b in backends
        for stage in b.stack.stages
        if stage.spec.check
    ]


def _table_of(backend: BackendConfig) -> Key:
    return ("backends", backend.name) if backend.swept else ("backends", backend.name, "options")


def _run(checks: Sequence[_Checked], python: str | None) -> list[list[str] | None]:
    report = _probe(checks, python)
    if report.rejection:
        refused = checks[len(report.answers)]
        key = _first_to_cause(report.rejection, refused, python) or refused.table
        raise ConfigError(report.rejection, key=key)
    return report.answers


def _first_to_cause(rejection: str, refused: _Checked, python: str | None) -> Key | None:
    """A check raises free text, so give it the options one by one, until it says the same."""
    table, plugin = refused
    given = list(leaves(plugin.given))
    trials: dict[int, _Checked] = {}
    for count in range(len(given))[-MOST_SUSPECTS:]:
        with suppress(ConfigError):  # some options are valid only together
            trials[count] = _Checked(table, configure(plugin.spec, given[:count], table))
    report = _probe(list(trials.values()), python)
    if report.rejection not in (None, rejection):
        return None
    if accepted := list(trials)[: len(report.answers)]:
        return given[accepted[-1]].key
    # It is refused with no options at all, so its name is at fault.
    name = ("run", "workload" if table == ("workload",) else "backends")
    return name if 0 in trials or not given else None


def _probe(checks: Sequence[_Checked], python: str | None) -> ProbeReport:
    requests = [Check(".".join(table), each.factory_ref(each.spec.check)) for table, each in checks]
    try:
        return probe(requests, python=python) if requests else ProbeReport()
    except ConfigError:
        raise
    except BenchError:
        # A check that crashes costs only its row: the worker will meet the same fault.
        return ProbeReport()
