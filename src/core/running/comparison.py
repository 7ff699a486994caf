"""A run from its configuration to its results: plan, claim a folder, measure."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..config.settings import Config, parse_config
from ..config.sources import FileTables, naming_lines
from ..contract.specs import WorkloadSpec
from ..errors import ConfigError
from ..files import scratch_for, write_text
from ..planning.cases import open_cases
from ..planning.configured import Configured
from ..planning.plan import Plan
from ..planning.planner import Planner, default_workload
from ..processes.preflight import checks_started_ahead
from ..progress import OnProgress, Progress
from ..protocol import Gpu
from ..registry import DISTRIBUTION, Registry
from ..results.model import Run, Tuning
from ..results.repeat import REPEAT_FILE, save_repeat_config
from ..results.store import (
    JOBS_FOLDER,
    PAGE_FILE,
    RESULTS_FILE,
    claimed_folder,
    load_run,
    may_write_page,
    require_usable,
)
from .cluster import cluster_slots
from .contention import Contention
from .ledger import Ledger, planned_rows, require_jobs_kept
from .resuming import describe_setup, require_same
from .runner import Runner
from .slots import Slot, has_spare_cores, local_slots

_RECORDS_FOLDER = "records"
_WAITING = "OpenMP waiting"
"""A key of a run's `setup`, which is there only if we chose passive waiting."""


@dataclass
class Session:
    """A claimed folder, and the slots that fill it."""

    plan: Plan
    slots: Sequence[Slot]
    ledger: Ledger
    records: Path
    stored: Run | None
    """The run that is being resumed."""
    deadline: float
    """A reading of `time.monotonic`."""
    on_progress: OnProgress
    interrupted: bool = False

    def take_up(self, *plans: Plan) -> None:
        """Call it first, with every cell that the folder may hold jobs of."""
        for plan in plans:
            self.ledger.add(plan)
        if self.stored:
            done = self.ledger.adopt_finished_jobs(self.stored)
            message = f"Resuming after {done} finished job{'' if done == 1 else 's'}."
            self.on_progress(Progress(message=message))

    def measure(self, plan: Plan, deadline: float) -> None:
        self.ledger.add(plan)
        runner = Runner(plan, self.slots, self.ledger, self.records, self.on_progress)
        runner.run(deadline)
        self.slots, self.interrupted = runner.slots, runner.interrupted


def plan_and_run(layers: Sequence[Mapping[str, Any]], on_progress: OnProgress) -> tuple[Run, bool]:
    """The run, and whether it was interrupted."""
    with configured(layers, on_progress) as config:
        return run_session(config, Registry(), on_progress, _measure_every_cell)


@contextmanager
def configured(layers: Sequence[Mapping[str, Any]], on_progress: OnProgress) -> Iterator[Config]:
    for note in (n for layer in layers if isinstance(layer, FileTables) for n in layer.notes):
        on_progress(Progress(message=note))
    with naming_lines(layers):
        yield parse_config(*layers)


def run_session(
    config: Config,
    registry: Registry,
    on_progress: OnProgress,
    work: Callable[[Session], None],
    tuning: Tuning | None = None,
) -> tuple[Run, bool]:
    settings = config.run
    deadline = time.monotonic() + (settings.budget or math.inf)
    out = Path(settings.out) if settings.out else None
    if out:
        require_usable(out, settings.resume)
    contention = Contention()
    with _slots_and_plan(config, registry, on_progress) as (slots, plan):
        run = Run(config=plan.resolved_config(), tuning=tuning, results=[])
        if settings.dry_run:
            if out and (out / RESULTS_FILE).exists():
                setup = describe_setup(plan, registry, slots)
                require_jobs_kept(_resumed(out, run, plan, setup), out)
                note = f"This is the whole plan; resuming skips the jobs that {out} has finished."
                on_progress(Progress(message=note))
            run.results = planned_rows(plan, "skipped", "this is a dry run")
            return run, False
        with claimed_folder(out, settings.resume) as folder:
            run.version = version(DISTRIBUTION)
            run.setup, run.folder = describe_setup(plan, registry, slots), folder
            is_resumed = (folder / RESULTS_FILE).exists()
            stored = _resumed(folder, run, plan, run.setup) if is_resumed else None
            if _waits_passively(plan, slots, stored, contention):
                run.setup[_WAITING], slots[0].waits_passively = "passive", True
                note = (
                    "The CPU was in use as this run began, so idle threads sleep and do not spin."
                )
                on_progress(Progress(message=note))
            now = datetime.now(UTC).isoformat(timespec="seconds")
            run.started = stored.started if stored else now
            if not save_repeat_config(run, folder, stored):
                note = f"{folder / REPEAT_FILE} is left alone; this run's is shown in {PAGE_FILE}."
                on_progress(Progress(message=note))
            with scratch_for(folder / JOBS_FOLDER / _RECORDS_FOLDER) as records:
                ledger = Ledger(run, folder, registry)
                session = Session(plan, slots, ledger, records, stored, deadline, on_progress)
                work(session)
    _write_page(run, folder, registry)
    return run, session.interrupted


@contextmanager
def _slots_and_plan(
    config: Config, registry: Registry, on_progress: OnProgress
) -> Iterator[tuple[list[Slot], Plan]]:
    """With cores to spare, the GPU's probe, the checks and the first workers start side by side."""
    settings, planner = config.run, Planner(config, registry, on_progress)
    with ExitStack() as for_the_run:
        with ExitStack() as for_planning:
            if settings.executor == "local":
                workload = _likely_first_workload(config, registry)
                if workload and has_spare_cores(settings):
                    checks = (
                        [workload.factory_ref(workload.spec.check)] if workload.spec.check else []
                    )
                    for_planning.enter_context(checks_started_ahead(checks))
                finding = local_slots(settings, workload.factory_ref() if workload else None)
            else:
                finding = cluster_slots(settings)
            slots = for_the_run.enter_context(finding)
            plan = planner.plan(min((s.gpu for s in slots), key=lambda g: g.free_bytes if g else 0))
        yield slots, plan


def _likely_first_workload(config: Config, registry: Registry) -> Configured[WorkloadSpec] | None:
    """The default one depends on the GPU, which is not known yet."""
    gpu = None if config.run.device == "cpu" else Gpu("any", free_bytes=sys.maxsize)
    with suppress(ConfigError):  # the planner reports it, if it applies to the real one too
        default, _ = default_workload(registry.workloads.values(), gpu)
        return next(open_cases(config, registry, default.name)).workload
    return None


def _measure_every_cell(session: Session) -> None:
    plan = session.plan
    session.take_up(plan)
    names = list(dict.fromkeys(backend.name for backend in plan.backends))
    rows = f" in {len(plan.cells)} rows" if len(plan.cells) > len(names) else ""
    places = f", {len(session.slots)} at a time" if len(session.slots) > 1 else ""
    message = f"Running {', '.join(names)}{rows} on {plan.device}{places}."
    session.on_progress(Progress(message=message))
    session.measure(plan, session.deadline)


def _resumed(folder: Path, run: Run, plan: Plan, setup: dict[str, str]) -> Run:
    stored = load_run(folder)
    if (stored.tuning is None) != (run.tuning is None):
        command = "bench-backends" + (" tune" if stored.tuning else "")
        raise ConfigError(f"cannot resume {folder}: it was begun by `{command}`")
    kept = {key: value for key, value in stored.setup.items() if key == _WAITING}
    require_same(stored, plan, setup | kept)
    return stored


def _waits_passively(
    plan: Plan, slots: Sequence[Slot], stored: Run | None, contention: Contention
) -> bool:
    """It is chosen once, since all the rows of a run must be timed alike."""
    if plan.settings.executor != "local" or slots[0].gpu:
        return False
    return _WAITING in stored.setup if stored else contention.calls_for_passive_waiting()


def _write_page(run: Run, folder: Path, registry: Registry) -> None:
    if may_write_page(folder):
        write_text(folder / PAGE_FILE, registry.render("html", run))
    else:
        run.warnings.append(
            f"another {PAGE_FILE} appeared in {folder} and was left alone; "
            "`bench-backends report --format html` prints this run's"
        )
