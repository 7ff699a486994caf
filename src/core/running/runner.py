"""Carry out a plan: a fresh worker for each turn, with the results saved after each."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from ..planning.plan import Plan
from ..progress import OnProgress, Progress
from ..results.model import Run
from .attempts import Attempt, JobMetadata
from .launch import Stopped
from .ledger import Ledger, unwritable
from .schedule import Turn, estimator, turns_of
from .slots import JobRequest, Slot, SlotLost

_POLL_S = 0.1
_MOST_LOSSES = 2
_INTERRUPTED = Stopped("interrupted", "interrupted")
_OUT_OF_TIME = Stopped("skipped", "the budget ran out")


class _Running(NamedTuple):
    turn: Turn
    slot: Slot
    start: float


class Runner:
    """Ctrl-C stops the run, keeps what finished and sets `interrupted`.

    Slots work in threads. All else, the caller's `on_progress` included, stays in this one.
    """

    def __init__(
        self,
        plan: Plan,
        slots: Sequence[Slot],
        ledger: Ledger,
        records: Path,
        on_progress: OnProgress,
    ) -> None:
        self._plan, self._ledger, self._on_progress = plan, ledger, on_progress
        self._records = records
        self.slots = list(slots)
        settings = plan.settings
        self._waiting = turns_of(plan.cells, settings.repeats, settings.budget is not None)
        self._running: dict[Future[list[Attempt]], _Running] = {}
        self._news: SimpleQueue[Progress] = SimpleQueue()
        self._quickest_s: dict[tuple[str, str], float] = {}
        self._losses: Counter[str] = Counter()
        self._deadline = math.inf
        self._done = self._total = 0
        self._end: float | None = None
        self._stop: Stopped | None = None

    @property
    def interrupted(self) -> bool:
        return self._stop is _INTERRUPTED

    def run(self, deadline: float = math.inf) -> Run:
        """`deadline` is a reading of `time.monotonic`."""
        self._deadline = deadline
        self._put_overlong_last()
        self._look_ahead()
        self._ledger.save()
        with ThreadPoolExecutor(len(self.slots) or 1) as pool:
            try:
                while self._advance(pool):
                    pass
            except BaseException:
                self._stop = _INTERRUPTED  # or leaving the pool would wait for the workers
                raise
        for cell, _ in () if self.interrupted else self._waiting:
            if self._stop:
                self._ledger.leave_out(cell, "skipped", "left out to keep within the budget")
            else:
                self._ledger.leave_out(cell, "interrupted", "no machine of its kind is left")
        return self._ledger.save()

    def _put_overlong_last(self) -> None:
        """Or a row that no budget of this size can finish would use up each one in turn."""
        ledger, half_s = self._ledger, (self._deadline - time.monotonic()) / 2
        overlong = {
            cell.id: cell
            for cell, repeat in self._waiting
            if ledger.cut_short_s(cell) > max(half_s, 0) and ledger.is_due(cell, repeat)
        }
        self._waiting.sort(key=lambda t: ledger.cut_short_s(t.cell) if t.cell.id in overlong else 0)
        for cell in overlong.values():
            message = (
                f"{cell.label} goes last: it was cut short after {ledger.cut_short_s(cell):.0f} s, "
                "and may need a larger --budget."
            )
            self._on_progress(Progress(message=message))

    def _advance(self, pool: ThreadPoolExecutor) -> bool:
        """Returns whether there is more to wait for."""
        try:
            if time.monotonic() >= self._deadline:
                self._stop = self._stop or _OUT_OF_TIME
            busy = [running.slot for running in self._running.values()]
            for slot in (slot for slot in self.slots if slot not in busy and not self._stop):
                if turn := self._take_turn(slot):
                    self._start(pool, turn, slot)
            if not self._running:
                return False
            finished, _ = wait(self._running, _POLL_S, FIRST_COMPLETED)
            while not self._news.empty():
                self._on_progress(self._news.get())
            for future in finished:
                self._finish(future)
        except KeyboardInterrupt:
            self._stop = _INTERRUPTED
        return True

    def _take_turn(self, slot: Slot) -> Turn | None:
        busy = {running.turn.cell.id for running in self._running.values()}
        position = 0
        while position < len(self._waiting):
            cell, repeat = self._waiting[position]
            if cell.id in busy or not self._ledger.may_run_on(cell, slot.kind):
                position += 1
                continue
            turn = self._waiting.pop(position)
            if not self._ledger.is_due(cell, repeat):
                continue
            # Even the quickest worker of this backend on this workload would not end in time.
            if time.monotonic() + self._quickest_s.get(_family(turn), 0) < self._deadline:
                return turn
            self._ledger.leave_out(cell, "skipped", "left out to keep within the budget")
        return None

    def _start(self, pool: ThreadPoolExecutor, turn: Turn, slot: Slot) -> None:
        (cell, repeat), settings = turn, self._plan.settings
        job, name = self._plan.job(cell), cell.backend.name
        is_warmed = settings.warm_start and repeat == 1 and not job.is_baseline
        due = (each for each, number in self._waiting if self._ledger.is_due(each, number))
        # A tune chooses its next row only after this one, and mostly in the same environment.
        upcoming = next(due, cell if self._ledger.run.tuning else None)
        request = JobRequest(
            cell.backend,
            job if repeat == 1 else job.timing_only(),
            JobMetadata(cell.id, repeat),
            self._ledger.new_folder(name),
            self._ledger.new_folder(f"{name} warm start") if is_warmed else None,
            settings,
            self._records,
            (upcoming.backend, self._plan.job(upcoming)) if upcoming else None,
        )
        self._ledger.bind(cell, slot.kind)
        future = pool.submit(
            slot.run, request, lambda news: self._news.put(self._about(turn, news)), self._check
        )
        self._running[future] = _Running(turn, slot, time.monotonic())

    def _finish(self, future: Future[list[Attempt]]) -> None:
        turn, slot, start = self._running[future]
        try:
            attempts = future.result()
        except Stopped as stop:
            self._ledger.leave_out(turn.cell, stop.status, stop.reason)
            news = Progress(status=stop.status)
        except SlotLost as loss:
            news = self._after_loss(turn, slot, str(loss))
        except OSError as error:
            raise unwritable(error, self._ledger.out) from None
        else:
            for attempt in attempts:
                self._ledger.record(attempt)
            self._note_duration(turn, attempts[0])
            news = Progress(status=attempts[0].outcome.status)
        if news.status == _OUT_OF_TIME.status:
            self._ledger.note_cut_short(turn.cell, time.monotonic() - start)
        del self._running[future]
        self._ledger.save()
        self._done += 1
        self._look_ahead()
        self._on_progress(self._about(turn, news))

    def _after_loss(self, turn: Turn, slot: Slot, reason: str) -> Progress:
        self.slots = [other for other in self.slots if other.machine != slot.machine]
        self._losses[turn.cell.id] += 1
        # The job itself may be what brings machines down.
        if self._losses[turn.cell.id] >= _MOST_LOSSES:
            self._waiting = [other for other in self._waiting if other.cell is not turn.cell]
            self._ledger.leave_out(turn.cell, "failed", f"{reason}, and so was the one before it")
            return Progress(status="failed")
        self._waiting.insert(0, turn)
        self._on_progress(Progress(message=f"{reason}; its job goes to another."))
        return Progress(status="put back")

    def _note_duration(self, turn: Turn, attempt: Attempt) -> None:
        if attempt.outcome.status == "ok":
            known_s = self._quickest_s.get(_family(turn), math.inf)
            self._quickest_s[_family(turn)] = min(known_s, sum(attempt.phases_s.values()))

    def _about(self, turn: Turn, news: Progress) -> Progress:
        repeats = turn.cell.backend.repeats(self._plan.settings.repeats)
        return replace(
            news,
            backend=turn.cell.label,
            repeat=turn.repeat,
            repeats=repeats,
            done=self._done,
            total=self._total,
            left_s=self._end and max(0, min(self._end, self._deadline) - time.monotonic()),
        )

    def _look_ahead(self) -> None:
        ledger, now = self._ledger, time.monotonic()
        due = [cell for cell, repeat in self._waiting if ledger.is_due(cell, repeat)]
        self._total = self._done + len(self._running) + len(due)
        rows = ((cell, ledger.row(cell)) for cell in self._plan.cells)
        if estimate := estimator([(cell, row) for cell, row in rows if row.status == "ok"]):
            running = self._running.values()
            work_s = sum(max(0, estimate(r.turn.cell) - (now - r.start)) for r in running)
            self._end = now + (work_s + sum(map(estimate, due))) / max(1, len(self.slots))

    def _check(self) -> None:
        if self._stop:
            raise Stopped(self._stop.status, self._stop.reason)


def _family(turn: Turn) -> tuple[str, str]:
    return turn.cell.backend.name, turn.cell.case.workload.spec.name
