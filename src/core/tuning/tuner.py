"""A tune from its configuration to its recipe: search, confirm, and conclude."""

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
from ..results.comparison import Comparison
from ..results.model import CUT_SHORT, Contribution, Row, Run, Tuning
from ..results.tuning import GIB, Confirmation, confirmations_of, fits
from ..running.comparison import Session, configured, run_session
from .budget import DEFAULT_BUDGET_S, Budget
from .recipe import recipe_of, require_replaceable, save_recipe, write_recipe
from .search import EAGER, Candidate, Search
from .space import Space, with_stages_listed

_SEED_OFFSET = 10_000
"""Past every seed that the search uses."""
_CONFIRMING_GENERATIONS = 5
_CALIBRATING_SHARE = 0.25
_NO_GAIN = (Comparison.TIED, Comparison.SLOWER)


def search_and_confirm(
    layers: Sequence[Mapping[str, Any]], max_memory_gib: float | None, on_progress: OnProgress
) -> tuple[Run, bool]:
    """The run, and whether it was interrupted."""
    is_number = isinstance(max_memory_gib, int | float) and 0 < max_memory_gib < math.inf
    if max_memory_gib is not None and not is_number:
        raise ConfigError(f"max_memory must be a number of GiB above 0, got {max_memory_gib!r}")
    registry = Registry()
    with configured(layers, on_progress) as config:
        config, unavailable = with_stages_listed(_with_budget(config), registry)
        if config.run.out:
            require_replaceable(Path(config.run.out))
        tuning = Tuning(max_memory_gib=max_memory_gib, unavailable=unavailable)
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
        self._session, self._ledger, plan = session, session.ledger, session.plan
        self._space = Space(plan, registry)
        assert self._ledger.run.tuning
        tuning = self._tuning = self._ledger.run.tuning
        earlier = self._earlier = (session.stored and session.stored.tuning) or Tuning()
        tuning.max_memory_gib = tuning.max_memory_gib or earlier.max_memory_gib
        tuning.winner, tuning.recipe = earlier.winner, earlier.recipe
        tuning.prompts_used = dict(earlier.prompts_used)
        tuning.unavailable |= self._space.unavailable
        most_bytes = tuning.max_memory_gib and tuning.max_memory_gib * GIB
        self._search = Search(self._space.stages, most_bytes)
        self._searching = _Round(_search_plan(plan, self._space), self._search.rows)
        self._rounds = [_Round(_confirmation_plan(plan, n), {}) for n in (1, 2, 3)]
        """Of confirmation. A stack goes on to the next only if its time was too noisy."""
        first = self._rounds[0]
        tuning.prompts_held_out = len(first.plan.quality.prompts)
        prompts = (len(self._searching.plan.quality.prompts), tuning.prompts_held_out)
        self._budget = Budget(plan.settings, session.deadline, self._search, first.rows, prompts)
        session.on_progress = partial(self._report, session.on_progress)

    def run(self) -> None:
        if self._session.stored:  # it may have been killed between its results and its recipe
            write_recipe(self._tuning.recipe, self._ledger.out)
        self._take_up_earlier_rows()
        self._measure([EAGER], self._budget.deadline, self._searching)
        if self._search.rows[EAGER].status == "ok":
            self._fit_to(self._search.rows[EAGER])
            while not self._session.interrupted and (self._search_on() or self._confirm_best()):
                pass
        self._conclude()

    def _report(self, on_progress: OnProgress, news: Progress) -> None:
        """The runner knows only of one batch."""
        done = sum(len(each.rows) for each in (self._searching, *self._rounds)) + news.done
        on_progress(replace(news, done=done, total=None, left_s=max(0, self._budget.left_s)))

    def _take_up_earlier_rows(self) -> None:
        if stored := self._session.stored:  # the other rows' ids follow from it
            self._space.calibrated = stored.results[0].calibrated
        candidates = list(dict.fromkeys(map(frozenset, self._earlier.tried.values())))
        rounds = [self._searching, *self._rounds]
        plans = [self._plan_of(candidates, each) for each in rounds]
        self._session.take_up(*plans)
        for each, plan in zip(rounds, plans, strict=True):
            for cell, candidate in zip(plan.cells, candidates, strict=True):
                if not self._ledger.forget_if_unmeasured(cell):
                    self._note(cell, candidate, each)

    def _fit_to(self, eager: Row) -> None:
        stages, self._space.calibrated = self._search.stages, eager.calibrated
        if self._session.plan.settings.quality_limits and not (
            eager.image or eager.model.get("sound")
        ):
            raise BenchError(f"{eager.workload} makes no picture or sound to hold to a limit")
        if self._tuning.max_memory_gib and not eager.peak_memory_bytes:
            raise BenchError("memory cannot be measured on this machine; leave max_memory out")
        if eager.model.get("random_weights") or not eager.pipeline:
            self._search.stages = {k: stage for k, stage in stages.items() if not stage.skips_work}
        names = ", ".join(self._search.stages) or "nothing, since no stage can run here"
        self._session.on_progress(Progress(message=f"Searching {names}."))

    def _search_on(self) -> bool:
        """Returns whether anything was worth the time."""
        search, most_s = self._search, self._budget.for_a_row_s()
        batch = [each for each in search.proposals() if search.expected_s(each) < most_s]
        if batch := batch[: len(self._session.slots)]:
            self._measure(batch, time.monotonic() + most_s, self._searching)
        return bool(batch)

    def _confirm_best(self) -> bool:
        """Returns whether a stack was rejected, so that the search goes on."""
        for candidate in self._search.contenders():
            self._confirm(candidate)
            if candidate not in self._search.contenders():
                return True
            if self._session.interrupted or self._standing(candidate) not in _NO_GAIN:
                break
        return False

    def _confirm(self, candidate: Candidate) -> None:
        for each in self._rounds:
            if not {EAGER, candidate} <= each.rows.keys():
                is_first = each is self._rounds[0]
                if not is_first and not self._has_time_to_repeat(candidate):
                    return
                how = "on other prompts and seeds" if is_first else "again, as that was too noisy"
                message = f"Confirming {self._search.rows[candidate].label} {how}."
                self._session.on_progress(Progress(message=message))
                within = self._with_prompts_that_fit(candidate, each)
                self._measure([EAGER, candidate], self._budget.deadline, within)
            if self._session.interrupted or self._standing(candidate) is not Comparison.TOO_NOISY:
                return

    def _with_prompts_that_fit(self, candidate: Candidate, within: _Round) -> _Round:
        plan = self._plan_of([candidate], within)
        if candidate in within.rows or not plan.job(plan.cells[0]).quality:
            return within
        count = self._tuning.prompts_used[plan.cells[0].id] = self._budget.prompts_for(candidate)
        quality = replace(plan.quality, prompts=plan.quality.prompts[:count])
        return within._replace(plan=replace(plan, quality=quality))

    def _has_time_to_repeat(self, candidate: Candidate) -> bool:
        row, eager, _ = self._confirmations(candidate)[-1]
        prompts = self._tuning.prompts_used.get(row.id, 0)
        return self._budget.allows_repeating(candidate, [row, eager], prompts)

    def _confirmations(self, candidate: Candidate) -> list[Confirmation]:
        if not candidate or candidate not in self._search.rows:
            return []
        return confirmations_of(self._ledger.run, self._search.rows[candidate].label)

    def _standing(self, candidate: Candidate) -> Comparison | None:
        """In its latest confirmation."""
        return finished[-1].comparison if (finished := self._confirmations(candidate)) else None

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
        tuning.untried, tuning.resume_budget_s = search.untried(), self._resume_budget_s()
        tuning.unavailable |= search.unavailable()
        tuning.too_noisy = [search.rows[each].label for each in self._too_noisy()]
        winner, held, recipe = self._winner(), self._earlier_winner(), tuning.recipe
        if held is not None and self._is_disproved(held):
            recipe = None
        elif held and self._timed_confirmations(held):
            winner = min(filter(None, (held, winner)), key=search.handicapped_ms)
        tuning.winner = None
        if winner is not None:
            row = self._timed_confirmations(winner)[-1] if winner else search.rows[EAGER]
            pairs = {each.name: search.without(each, winner) for each in winner}
            tuning.contributions = [
                Contribution(stage=name, without=pair[0].id, added=pair[1].id)
                for name in search.stages
                if (pair := pairs.get(name))
            ]
            tuning.winner = row.id
            recipe = recipe_of(self._session.plan, self._space.backend(winner), row)
        save_recipe(recipe, self._ledger)

    def _resume_budget_s(self) -> int | None:
        if not (pending := self._search.pending()):
            return None
        row_s = self._search.expected_s(pending[0])
        if cut_short := self._search.rows.get(pending[0]):
            row_s = max(row_s, self._ledger.run.cut_short_s.get(cut_short.id, 0))
        return self._budget.needed_for_s(row_s)

    def _winner(self) -> Candidate | None:
        """None if noise, the budget, faults or Ctrl-C left the question open."""
        search = self._search
        confirmed = [each for each in search.rows if self._standing(each) is Comparison.FASTER]
        if found := confirmed or list(filter(self._is_always_ahead, self._too_noisy())):
            return min(found, key=search.handicapped_ms)
        others = [row for each, row in search.rows.items() if each]
        has_learnt = any(row.step for row in others) or not (
            search.untried() or any(row.status == "failed" for row in others)
        )
        is_settled = all(self._standing(each) in _NO_GAIN for each in search.contenders())
        if self._session.interrupted or not (has_learnt and is_settled):
            return None
        return search.fastest([EAGER])

    def _too_noisy(self) -> list[Candidate]:
        """The stacks whose latest time can be told neither from eager's nor to tie with it."""
        return [
            each
            for each in self._search.contenders()
            if (self._standing(each) or self._search.comparison(each)) is Comparison.TOO_NOISY
        ]

    def _is_always_ahead(self, candidate: Candidate) -> bool:
        """Clearly in the search, and at least by its median in every confirmation."""
        rows = self._timed_confirmations(candidate)
        is_ahead = all((row.pipeline_speedup or row.speedup or 0) > 1 for row in rows)
        return bool(rows) and is_ahead and self._search.comparison(candidate) is Comparison.FASTER

    def _timed_confirmations(self, candidate: Candidate) -> list[Row]:
        return [each.row for each in self._confirmations(candidate) if each.comparison]

    def _earlier_winner(self) -> Candidate | None:
        """Of the tune that is being resumed. Its recipe stays until it is beaten or disproved."""
        choices = self._earlier.tried.get(self._earlier.winner or "")
        return None if choices is None else frozenset(choices)

    def _is_disproved(self, candidate: Candidate) -> bool:
        """By missing a limit, or by showing no gain. A worker that fails proves nothing."""
        if candidate not in self._search.rows:
            return False
        rows = [self._search.rows[candidate], *(c.row for c in self._confirmations(candidate))]
        return self._standing(candidate) in _NO_GAIN or any(
            row.status == "inaccurate" or not fits(row, self._tuning.max_memory_gib) for row in rows
        )


def _search_plan(plan: Plan, space: Space) -> Plan:
    once = replace(plan.settings, repeats=1, warm_start=False, keep_compiled=False)
    quality = split_for_confirmation(plan.settings, plan.quality)[0]
    most_s = _CALIBRATING_SHARE * (plan.settings.budget or DEFAULT_BUDGET_S)
    return replace(
        plan,
        config=replace(plan.config, run=replace(once, profile=False, resolutions=[])),
        quality=quality,
        calibrations=space.calibrations(quality.prompts, most_s),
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
