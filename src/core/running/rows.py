"""Build a backend's row out of what its workers found."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from statistics import median
from typing import Any

from ..config.settings import RunSettings
from ..planning.plan import Cell
from ..processes.sandbox import shares_compiler_caches
from ..protocol import IMAGE_FILE, LOG_FILE, TRACE_FILE, VIDEO_FILE, WORST_PAIR_FILE, Outcome
from ..results.combine import combine_figures, over
from ..results.figures import Facts, Findings
from ..results.model import SAVED_FOLDER, Row, Status
from ..results.peaks import peak_tflops
from ..secrets import disguised, has_secret_name
from .attempts import Attempt


def empty_row(cell: Cell, status: Status, reason: str | None) -> Row:
    case, backend = cell.case, cell.backend
    return Row(
        id=cell.id,
        backend=backend.name,
        use=backend.stack.name,
        workload=case.workload.spec.name,
        params=case.params,
        options=backend.public_options,
        case=case.swept,
        swept=backend.swept,
        lossy=backend.stack.tolerance is not None,
        is_baseline=backend.stack.is_baseline,
        status=status,
        reason=reason,
    )


def build_row(cell: Cell, attempts: Sequence[Attempt], settings: RunSettings, out: Path) -> Row:
    """A backend's attempts end at its first fault, so the last one gives the status."""
    if len(attempts) > 1 and attempts[-1].was_stopped:
        attempts = attempts[:-1]
    last = attempts[-1]
    row = empty_row(cell, last.outcome.status, last.outcome.reason)
    vars(row).update(_fields_of(Facts, last.outcome))
    if row.environment:
        place = {key: value for key, value in last.metadata.place.items() if key != "kind"}
        row.environment = row.environment | place
    row.phases_s = last.phases_s
    row.log = _relative(last.folder / LOG_FILE, out)
    row.warnings = list(dict.fromkeys(w for attempt in attempts for w in attempt.outcome.warnings))
    if last.outcome.measured is None:
        return row

    first = attempts[0]  # the only one that does more than the timing
    vars(row).update(_fields_of(Findings, first.outcome))
    row.saved = _relative(first.folder / SAVED_FOLDER, out)
    if quality := row.quality:
        row.quality = replace(quality, worst_pair=_relative(first.folder / WORST_PAIR_FILE, out))
    if profile := row.profile:
        row.profile = replace(profile, trace=_relative(first.folder / TRACE_FILE, out))
    _add_figures(row, [attempt.outcome for attempt in attempts])
    row.image = _relative(last.folder / IMAGE_FILE, out)
    row.video = _relative(last.folder / VIDEO_FILE, out)
    if row.status == "ok" and row.repeats < (planned := cell.backend.repeats(settings.repeats)):
        row.warnings.append(f"only {row.repeats} of {planned} repeats finished")
    for fact in ("torch", "diffusers"):
        if len({attempt.outcome.environment.get(fact) for attempt in attempts}) > 1:
            row.warnings.append(f"its repeats ran under different versions of {fact}")
    if len({attempt.outcome.model.get("fingerprint") for attempt in attempts}) > 1:
        row.warnings.append("its repeats ran on different weights")
    _note_own_variables(row, cell.backend.env)
    return row


def add_warm_start(row: Row, attempt: Attempt | None) -> None:
    if attempt is None:
        row.warnings.append("the run stopped before its warm start")
    elif attempt.outcome.status == "ok":
        row.warm_start_s = attempt.outcome.compile_s
    else:
        row.warnings.append(
            f"the warm start ended {attempt.outcome.status}: {attempt.outcome.reason}"
        )


def _fields_of(kind: type[Facts | Findings], outcome: Outcome) -> dict[str, Any]:
    return {each.name: getattr(outcome, each.name) for each in fields(kind)}


def _add_figures(row: Row, outcomes: Sequence[Outcome]) -> None:
    measured = [outcome.measured for outcome in outcomes if outcome.measured]
    vars(row).update(vars(combine_figures(measured)))
    row.repeats = len(measured)
    row.eager_step_ms = [outcome.eager_step_ms for outcome in outcomes if outcome.eager_step_ms]
    row.compile_s = over(median, (outcome.compile_s for outcome in outcomes))
    row.repeat_compile_s = [o.compile_s for o in outcomes if o.compile_s is not None]
    if row.flops and row.step:
        row.tflops = row.flops / row.step.median_ms / 1e9
        peak = peak_tflops(row.environment.get("device", ""), row.params["dtype"])
        row.peak_share = row.tflops / peak if peak else None


def _note_own_variables(row: Row, env: Mapping[str, str]) -> None:
    if own := sorted(name for name in env if not has_secret_name(name)):
        row.environment["own_variables"] = {name: disguised(name, env[name]) for name in own}
    if shares_compiler_caches(env):
        row.warnings.append("its env names a cache folder, so the compile time may not be cold")


def _relative(file: Path, out: Path) -> str | None:
    return file.relative_to(out).as_posix() if file.exists() else None
