"""A tune from its configuration to its recipe: search, confirm, and keep within the budget."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..config.settings import Config
from ..errors import BenchError, ConfigError
from ..planning.plan import Cell, Plan
from ..planning.quality import split_for_confirmation
from ..progress import OnProgress, Progress
from ..registry import Registry
from ..results.model import CUT_SHORT, Contribution, Row, Run, Tuning
from ..results.ranking import against_eager
from ..results.standing import Standing
from ..results.tuning import GIB, confirmation, fits
from ..running.comparison import Session, configured, run_session
from .recipe import recipe_of, require_replaceable, save_recipe
from .search import EAGER, Candidate, Search
from .space import Space, with_stages_listed

DEFAULT_BUDGET_S = 1800

_SEED_OFFSET = 10_000
"""Past every seed that the search uses."""
_CONFIRMING_GENERATIONS = 5
_CONFIRMING_FACTOR = 1.5
"""A confirmation's time over a search row's: it has more generations, prompts and checks."""
_PAGE_S = 5
_BUDGET_MARGIN = 1.2
"""A factor on the advised budget, since start-up and workers vary in time."""


def search_and_confirm(
    layers: Sequence[Mapping[str, Any]], max_memory_gib: float | None, on_progress: OnProgress
) -> tuple[Run, bool]:
    """The run, and whether it was interrupted."""
    is_number = isinstance(max_memory_gib, int | float) and 0 < max_memory_gib < math.inf
    if max_memory_gib is not None and not is_number:
        raise ConfigError(f"max_memory must be a number of GiB above 0, got {max_memory_gib!r}")
    registry = Registry()
    with configured(layers, on_progress) as config:
        config = with_stages_listed(_with_budget(config), registry, on_progress)
        if config.run.out:
            require_replaceable(Path(config.run.out))
        tuning = Tuning(max_memory_gib=max_memory_gib)
        return run_session(
            config, registry, on_progress, lambda session: _Tuner(session, registry).run(), tuning
        )


def _with_budget(config: Config) -> Config:
    return replace(config, run=replace(config.run, budget=config.run.budget or DEFAULT_BUDGET_S))


class _Round(NamedTuple):
    plan: Plan
    rows: dict[Candidate, Row]


class _Tuner:
    def __init__(self, session: Session, registry: Registry) -> None:
        self._session, self._ledger = session, session.ledger
        self._space = Space(session.plan, registry)
        self._deadline = session.deadline - _PAGE_S
        left_s = self._deadline - time.monotonic()
        self._overhead_s = (session.plan.settings.budget or DEFAULT_BUDGET_S) - left_s
        assert self._ledger.run.tuning
        tuning = self._tuning = self._ledger.run.tuning
        self._earlier = (session.stored and session.stored.tuning) or Tuning()
        tuning.max_memory_gib = tuning.max_memory_gib or self._earlier.max_memory_gib
        tuning.recipe = self._earlier.recipe
        most_bytes = tuning.max_memory_gib and tuning.max_memory_gib * GIB
        self._search = Search(self._space.stages, most_bytes)
        self._searching = _Round(_search_plan(session.plan), self._search.rows)
        self._confirmations = [_Round(_confirmation_plan(session.plan, n), {}) for n in (1, 2, 3)]
        """A stack goes on to the next only if its time was too noisy."""
        session.on_progress = partial(self._report, session.on_progress)

    def run(self) -> None:
        self._take_up_earlier_rows()
        self._measure([EAGER], self._deadline, self._searching)
        if self._search.rows[EAGER].status == "ok":
            self._fit_to(self._search.rows[EAGER])
            while not self._session.interrupted and (self._search_on() or self._confirm_best()):
                pass
        self._conclude()

    def _report(self, on_progress: OnProgress, news: Progress) -> None:
        """The runner knows only of one batch."""
        done = sum(len(each.rows) for each in (self._searching, *self._confirmations)) + news.done
        left_s = max(0, self._deadline - time.monotonic())
        on_progress(replace(news, done=done, total=None, left_s=left_s))

    def _take_up_earlier_rows(self) -> None:
        candidates = list(dict.fromkeys(map(frozenset, self._earlier.tried.values())))
        rounds = [self._searching, *self._confirmations]
        plans = [self._plan_of(candidates, each) for each in rounds]
        self._session.take_up(*plans)
        for each, plan in zip(rounds, plans, strict=True):
            for cell, candidate in zip(plan.cells, candidates, strict=True):
                if not self._ledger.forget_if_unmeasured(cell):
                    self._note(cell, candidate, each)

    def _fit_to(self, eager: Row) -> None:
        stages = self._search.stages
        if self._session.plan.settings.quality_limits and not eager.image:
            raise BenchError(f"{eager.workload} makes no picture, so it can have no quality limit")
        if self._tuning.max_memory_gib and not eager.peak_memory_bytes:
            raise BenchError("memory cannot be measured on this machine; leave max_memory out")
        if eager.model.get("random_weights") or not eager.pipeline:
            self._search.stages = {k: stage for k, stage in stages.items() if stage.kind != "cache"}
        names = ", ".join(self._search.stages) or "nothing, since no stage can run here"
        self._session.on_progress(Progress(message=f"Searching {names}."))

    def _search_on(self) -> bool:
        """Returns whether anything was worth the time. What wins must still be confirmed."""
        search = self._search
        left_s = self._deadline - time.monotonic() - self._confirming_s(EAGER)
        most_s = min(left_s - self._reserved_s(), left_s / (1 + _CONFIRMING_FACTOR))
        batch = [each for each in search.proposals() if search.expected_s(each) < most_s]
        if batch := batch[: len(self._session.slots)]:
            self._measure(batch, time.monotonic() + most_s, self._searching)
        return bool(batch)

    def _reserved_s(self) -> float:
        """Time to confirm the best stack, and also the next best if the first is lossy."""
        if not (best := self._search.best()):
            return 0
        return (1 + self._search.rows[best].lossy) * self._confirming_s(best)

    def _resume_budget_s(self) -> int | None:
        """A budget under which a resumed tune would start the next stack. See `_search_on`."""
        if not (pending := self._search.pending()):
            return None
        row_s = self._search.expected_s(pending[0])
        if cut_short := self._search.rows.get(pending[0]):
            row_s = max(row_s, self._ledger.run.cut_short_s.get(cut_short.id, 0))
        row_s += max(self._reserved_s(), row_s * _CONFIRMING_FACTOR)
        needed_s = self._overhead_s + self._confirming_s(EAGER) + row_s
        return 10 * math.ceil(_BUDGET_MARGIN * needed_s / 10)

    def _confirm_best(self) -> bool:
        """Returns whether it was rejected, so that the search goes on."""
        if not (best := self._search.best()):
            return False
        for each in self._confirmations:
            if best not in each.rows:
                is_first = each is self._confirmations[0]
                if not is_first and not self._has_time_to_repeat(best):
                    break
                how = "on other prompts and seeds" if is_first else "again, as that was too noisy"
                message = f"Confirming {self._search.rows[best].label} {how}."
                self._session.on_progress(Progress(message=message))
                self._measure([EAGER, best], self._deadline, each)
            if self._session.interrupted or self._standing(best) is not Standing.TOO_NOISY:
                break
        return self._search.best() != best

    def _standing(self, candidate: Candidate | None) -> Standing | None:
        """In its latest confirmation."""
        if not (candidate and (finished := self._confirmations_of(candidate))):
            return None
        rows = finished[-1]
        return confirmation(rows[candidate], [*rows.values()], self._tuning.max_memory_gib)

    def _confirmations_of(self, candidate: Candidate) -> list[dict[Candidate, Row]]:
        rounds = (each.rows for each in self._confirmations if candidate in each.rows)
        return [rows for rows in rounds if rows[candidate].status not in CUT_SHORT]

    def _has_time_to_repeat(self, candidate: Candidate) -> bool:
        rows = self._confirmations_of(candidate)[-1]
        took_s = rows[EAGER].worker_s + rows[candidate].worker_s
        return time.monotonic() + took_s < self._deadline

    def _is_always_ahead(self, candidate: Candidate) -> bool:
        """Clearly in the search, and at least by its median in every confirmation."""
        searched = self._search.rows
        rows = [each[candidate] for each in self._confirmations_of(candidate)]
        is_clear = against_eager(searched[candidate], [*searched.values()]) is Standing.FASTER
        return is_clear and all((row.pipeline_speedup or row.speedup or 0) > 1 for row in rows)

    def _confirming_s(self, candidate: Candidate) -> float:
        if candidate in self._confirmations[0].rows:
            return 0
        return _CONFIRMING_FACTOR * self._search.expected_s(candidate)

    def _measure(self, batch: list[Candidate], deadline: float, within: _Round) -> None:
        plan = self._plan_of(batch, within)
        pairs = list(zip(plan.cells, batch, strict=True))
        self._tuning.tried |= {cell.id: sorted(candidate) for cell, candidate in pairs}
        self._session.measure(plan, deadline)
        for cell, candidate in pairs:
            self._note(cell, candidate, within)

    def _plan_of(self, batch: Sequence[Candidate], within: _Round) -> Plan:
        [case] = within.plan.cases
        return replace(within.plan, cells=[Cell(case, self._space.backend(c)) for c in batch])

    def _note(self, cell: Cell, candidate: Candidate, within: _Round) -> None:
        self._tuning.tried[cell.id] = sorted(candidate)
        row = within.rows[candidate] = self._ledger.row(cell)
        is_allowed = row.status == "ok" and fits(row, self._tuning.max_memory_gib)
        if within is self._searching:
            self._search.record(candidate, row)
        elif candidate and not is_allowed and row.status not in CUT_SHORT:
            self._search.reject(candidate, row)

    def _conclude(self) -> None:
        tuning, search = self._tuning, self._search
        tuning.untried, tuning.recipe = search.untried(), None
        tuning.resume_budget_s = self._resume_budget_s()
        if (winner := self._winner()) is not None:
            row = (self._confirmations_of(winner)[-1] if winner else search.rows)[winner]
            pairs = {each.name: search.without(each, winner) for each in winner}
            tuning.contributions = [
                Contribution(stage=name, without=pair[0].id, added=pair[1].id)
                for name in search.stages
                if (pair := pairs.get(name))
            ]
            tuning.winner = row.id
            tuning.recipe = recipe_of(self._session.plan, self._space.backend(winner), row)
        self._ledger.save()
        save_recipe(tuning.recipe, self._ledger.out)

    def _winner(self) -> Candidate | None:
        """None if the budget, faults or Ctrl-C left the question open."""
        search = self._search
        if confirmed := [each for each in search.rows if self._standing(each) is Standing.FASTER]:
            return min(confirmed, key=search.handicapped_ms)
        others = [row for each, row in search.rows.items() if each]
        has_learnt = any(row.step for row in others) or not (
            search.untried() or any(row.status == "failed" for row in others)
        )
        standing = self._standing(best := search.best())
        if self._session.interrupted or not has_learnt or not (best == EAGER or standing):
            return None
        if best and standing is Standing.TOO_NOISY and self._is_always_ahead(best):
            return best
        return search.fastest([EAGER])


def _search_plan(plan: Plan) -> Plan:
    once = replace(plan.settings, repeats=1, warm_start=False, keep_compiled=False)
    return replace(
        plan,
        config=replace(plan.config, run=replace(once, profile=False, resolutions=[])),
        quality=split_for_confirmation(plan.settings, plan.quality)[0],
    )


def _confirmation_plan(plan: Plan, number: int) -> Plan:
    """A case of its own, with another seed."""
    [case], settings = plan.cases, plan.settings
    seed = case.workload.options["seed"] + number * _SEED_OFFSET
    workload = replace(case.workload, options=case.workload.options | {"seed": seed})
    generations = number * (settings.generations or _CONFIRMING_GENERATIONS)
    return replace(
        plan,
        config=replace(plan.config, run=replace(settings, generations=generations)),
        cells=[Cell(replace(case, workload=workload, swept={"seed": seed}), plan.backends[0])],
        quality=split_for_confirmation(settings, plan.quality)[1],
    )
