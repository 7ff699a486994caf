"""What a run has measured so far, and the `results.json` that says so."""

import errno
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ..config.settings import RunSettings
from ..errors import BenchError, ConfigError, summarise
from ..files import remove_folder, remove_partials
from ..planning.plan import Cell, Plan
from ..protocol import (
    EVENTS_FILE,
    IMAGE_FILE,
    JOB_FILE,
    LOG_FILE,
    METADATA_FILE,
    OUTCOME_FILE,
    TRACE_FILE,
    VIDEO_FILE,
    WORST_PAIR_FILE,
)
from ..registry import Registry
from ..results.model import BUILT_FOR_FILE, SAVED_FOLDER, Row, Run, Status
from ..results.soundness import require_sound
from ..results.speedups import add_speedups
from ..results.store import JOBS_FOLDER, save_run
from ..results.verdict import judge
from ..secrets import Secrets
from .attempts import Attempt, read_attempt, read_metadata
from .rows import add_warm_start, build_row, empty_row

_UNFINISHED = "the run ended before this row did"
_JOB_NAME = re.compile(r"(\d{2,9})-[A-Za-z0-9-]*")
JOB_CONTENTS = (
    *(JOB_FILE, METADATA_FILE, EVENTS_FILE, OUTCOME_FILE, LOG_FILE, IMAGE_FILE, VIDEO_FILE),
    WORST_PAIR_FILE,
    *(TRACE_FILE, TRACE_FILE.removesuffix(".gz"), SAVED_FOLDER, BUILT_FOR_FILE),
)
"""Anything else in a job's folder is the user's."""


class Ledger:
    def __init__(self, run: Run, out: Path, registry: Registry) -> None:
        """It fills in the results of `run`."""
        self.run, self.out = run, out
        self._word = partial(registry.render, "verdict")
        self._cells: dict[str, Cell] = {}
        self._settings: dict[str, RunSettings] = {}
        self._rows: dict[str, Row] = {}
        self._attempts: dict[str, dict[int, Attempt]] = defaultdict(dict)
        self._warm_starts: dict[str, Attempt] = {}
        self._kinds: dict[int, str] = {}
        self._jobs = 0

    def add(self, plan: Plan) -> None:
        """A cell that it has already keeps its row."""
        rows = planned_rows(plan, "interrupted", _UNFINISHED)
        for cell, row in zip(plan.cells, rows, strict=True):
            self._cells[cell.id], self._settings[cell.id] = cell, plan.settings
            self._rows.setdefault(cell.id, row)

    def row(self, cell: Cell) -> Row:
        return self._rows[cell.id]

    def forget_if_unmeasured(self, cell: Cell) -> bool:
        if is_unmeasured := not self._attempts[cell.id]:
            del self._rows[cell.id]
        return is_unmeasured

    def adopt_finished_jobs(self, stored: Run) -> int:
        """Take up what an earlier parent left, and clear away what it did not finish."""
        require_jobs_kept(stored, self.out)
        self.run.cut_short_s = stored.cut_short_s
        jobs, unfinished = self.out / JOBS_FOLDER, []
        remove_partials(jobs, _JOB_NAME.fullmatch)
        for folder in sorted(jobs.glob("*")):
            if not (number := _JOB_NAME.fullmatch(folder.name)):
                continue
            self._jobs = max(self._jobs, int(number[1]))
            if not self._adopt(folder) and self._holds_only_a_job(folder):
                unfinished.append(folder)
        for folder in unfinished:
            remove_folder(folder)
        self._gather_rows()
        return sum(map(len, self._attempts.values()))

    def _adopt(self, folder: Path) -> bool:
        """Returns whether it held a finished job."""
        if not (folder / OUTCOME_FILE).exists():
            return False
        with _as_damage_to(folder):
            cell = self._cells[read_metadata(folder).row]
            remove_partials(folder, JOB_CONTENTS.__contains__)
            attempt = read_attempt(folder, Secrets(cell.backend.variant.env))
            if attempt.deserves_another_try(self._settings[cell.id].timeout):
                return False
            self.record(attempt)
            require_sound(Run(results=[self._rows[cell.id]]))
        return True

    def _holds_only_a_job(self, folder: Path) -> bool:
        """Whether it is of this run's making, and the user has put nothing into it."""
        try:
            is_own = not folder.is_symlink() and read_metadata(folder).row in self._cells
        except BenchError:
            return False
        if is_own:
            remove_partials(folder, JOB_CONTENTS.__contains__)
        return is_own and all(path.name in JOB_CONTENTS for path in folder.iterdir())

    def new_folder(self, name: str) -> Path:
        self._jobs += 1
        slug = re.sub(r"[^A-Za-z0-9]+", "-", name)[:60].strip("-")
        return self.out / JOBS_FOLDER / f"{self._jobs:02}-{slug}"

    def is_due(self, cell: Cell, repeat: int) -> bool:
        """A row's turns end at its first fault."""
        attempts = self._attempts[cell.id]
        return repeat not in attempts and all(a.outcome.status == "ok" for a in attempts.values())

    def may_run_on(self, cell: Cell, kind: str) -> bool:
        return self._kinds.get(id(cell.case), kind) == kind

    def bind(self, cell: Cell, kind: str) -> None:
        self._kinds[id(cell.case)] = kind

    def record(self, attempt: Attempt) -> None:
        metadata = attempt.metadata
        cell = self._cells[metadata.row]
        self.bind(cell, metadata.place["kind"])
        if metadata.is_warm_start:
            self._warm_starts[cell.id] = attempt
        else:
            self._attempts[cell.id][metadata.repeat] = attempt
        attempts = [attempt for _, attempt in sorted(self._attempts[cell.id].items())]
        if attempts:
            settings = self._settings[cell.id]
            row = self._rows[cell.id] = build_row(cell, attempts, settings, self.out)
            if settings.warm_start and row.status == "ok" and not row.is_baseline:
                add_warm_start(row, self._warm_starts.get(cell.id))

    def cut_short_s(self, cell: Cell) -> float:
        return self.run.cut_short_s.get(cell.id, 0)

    def note_cut_short(self, cell: Cell, seconds: float) -> None:
        self.run.cut_short_s[cell.id] = max(self.cut_short_s(cell), round(seconds, 1))

    def leave_out(self, cell: Cell, status: Status, reason: str) -> None:
        if not self._attempts[cell.id]:
            self._rows[cell.id] = empty_row(cell, status, reason)

    def save(self) -> Run:
        self._gather_rows()
        judge(self.run, self._word)
        try:
            save_run(self.run, self.out)
        except OSError as error:
            raise unwritable(error, self.out) from None
        return self.run

    def _gather_rows(self) -> None:
        self.run.results = list(self._rows.values())
        for rows in self.run.by_case().values():
            add_speedups(rows)


def require_jobs_kept(stored: Run, out: Path) -> None:
    """Rows are rebuilt from their jobs' folders, so resuming would drop one that has none."""
    finished: Counter[str] = Counter()
    for folder in (out / JOBS_FOLDER).glob("*"):
        if not _JOB_NAME.fullmatch(folder.name):
            continue
        if (folder / OUTCOME_FILE).exists():
            with _as_damage_to(folder):
                metadata = read_metadata(folder)
            finished[metadata.row] += not metadata.is_warm_start
    for row in stored:
        if row.status == "ok" and row.repeats > finished[row.id]:
            raise ConfigError(f"cannot resume: the files of {row.label} are gone from {out}")


@contextmanager
def _as_damage_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # figures of the right type may still make no sense
        cause = summarise(error)
        problem = cause if isinstance(error, BenchError) else f"{folder} is damaged: {cause}"
        raise ConfigError(f"cannot resume: {problem}") from None


def planned_rows(plan: Plan, status: Status, reason: str) -> list[Row]:
    return [
        empty_row(cell, "unavailable", cell.backend.unavailable)
        if cell.backend.unavailable
        else empty_row(cell, status, reason)
        for cell in plan.cells
    ]


def unwritable(error: OSError, out: Path) -> OSError:
    remedy = "free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "mend that"
    return OSError(
        f"the run stopped: {error.strerror or error}. Finished rows are kept in {out}; "
        f"{remedy}, and run the same command with --resume"
    )
