"""A run from its configuration to its results: plan, claim a folder, measure."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..config.settings import Config, parse_config
from ..config.sources import FileTables, naming_lines
from ..files import write_text
from ..planning.plan import Plan
from ..planning.planner import Planner
from ..progress import OnProgress, Progress
from ..registry import Registry
from ..results.model import Run
from ..results.repeat import REPEAT_FILE, save_repeat_config
from ..results.store import (
    PAGE_FILE,
    RESULTS_FILE,
    claimed_folder,
    load_run,
    may_write_page,
    require_usable,
)
from .cluster import cluster_slots
from .ledger import Ledger, planned_rows, require_jobs_kept
from .resuming import describe_setup, require_same
from .runner import Runner
from .slots import Slot, local_slots


def plan_and_run(layers: Sequence[Mapping[str, Any]], on_progress: OnProgress) -> tuple[Run, bool]:
    """The run, and whether it was interrupted."""
    for note in (n for layer in layers if isinstance(layer, FileTables) for n in layer.notes):
        on_progress(Progress(message=note))
    with naming_lines(layers):
        return _run(parse_config(*layers), on_progress)


def _run(config: Config, on_progress: OnProgress) -> tuple[Run, bool]:
    settings, registry = config.run, Registry()
    deadline = time.monotonic() + (settings.budget or math.inf)
    out = Path(settings.out) if settings.out else None
    if out:
        require_usable(out, settings.resume)
    planner = Planner(config, registry, on_progress)
    is_local = settings.executor == "local"
    with nullcontext(local_slots(settings)) if is_local else cluster_slots(settings) as slots:
        plan = planner.plan(min((s.gpu for s in slots), key=lambda g: g.free_bytes if g else 0))
        if settings.dry_run:
            if out and (out / RESULTS_FILE).exists():
                stored = load_run(out)
                require_same(stored, plan, describe_setup(plan, registry, slots))
                require_jobs_kept(stored, out)
                note = f"This is the whole plan; resuming skips the jobs that {out} has finished."
                on_progress(Progress(message=note))
            rows = planned_rows(plan, "skipped", "this is a dry run")
            return Run(config=plan.resolved_config(), results=rows), False
        with claimed_folder(out, settings.resume) as folder:
            ledger = _open_ledger(plan, folder, describe_setup(plan, registry, slots), on_progress)
            on_progress(Progress(message=_announcement(plan, slots)))
            runner = Runner(plan, slots, ledger, folder, on_progress)
            run = runner.run(deadline)
    _write_page(run, folder, registry)
    return run, runner.interrupted


def _write_page(run: Run, folder: Path, registry: Registry) -> None:
    if may_write_page(folder):
        write_text(folder / PAGE_FILE, registry.render("html", run))
    else:
        run.warnings.append(
            f"another {PAGE_FILE} appeared in {folder} and was left alone; "
            "`bench-backends report --format html` prints this run's"
        )


def _open_ledger(plan: Plan, out: Path, setup: dict[str, str], on_progress: OnProgress) -> Ledger:
    stored = load_run(out) if (out / RESULTS_FILE).exists() else None
    if stored:
        require_same(stored, plan, setup)
        ledger = Ledger(plan, out, stored.started, setup)
        done = ledger.adopt_finished_jobs(stored)
        on_progress(Progress(message=f"Resuming after {done} finished job{'s' * (done != 1)}."))
    else:
        ledger = Ledger(plan, out, datetime.now(UTC).isoformat(timespec="seconds"), setup)
    if not save_repeat_config(Run(config=plan.resolved_config(), results=[]), out, stored):
        note = f"{out / REPEAT_FILE} is left alone; this run's own is shown in {PAGE_FILE}."
        on_progress(Progress(message=note))
    return ledger


def _announcement(plan: Plan, slots: Sequence[Slot]) -> str:
    names = list(dict.fromkeys(backend.name for backend in plan.backends))
    rows = f" in {len(plan.cells)} rows" if len(plan.cells) > len(names) else ""
    places = f", {len(slots)} at a time" if len(slots) > 1 else ""
    return f"Running {', '.join(names)}{rows} on {plan.device}{places}."
