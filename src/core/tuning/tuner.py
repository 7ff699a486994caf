"""A tune from its configuration to its recipe: search, confirm, and keep within the budget."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..config.settings import Config
from ..errors import BenchError, ConfigError
from ..planning.plan import Cell, Plan
from ..planning.quality import split_for_confirmation
from ..progress import OnProgress, Progress
from ..registry import Registry
from ..results.model import Contribution, Row, Run, Tuning
from ..results.tuning import GIB, is_confirmed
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
_NO_FAULT = ("ok", "skipped", "interrupted")


def search_and_confirm(
    layers: Sequence[Mapping[str, Any]], max_memory_gib: float | None, on_progress: OnProgress
) -> tuple[Run, bool]:
    """The run, and whether it was interrupted."""
    if max_memory_gib is not None and not 0 < max_memory_gib < float("inf"):
        raise ConfigError(f"max_memory must be a number of GiB above 0, got {max_memory_gib}")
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


class _Tuner:
    def __init__(self, session: Session, registry: Registry) -> None:
        self._session, self._ledger = session, session.ledger
        self._space = Space(session.plan, registry)
        self._deadline = session.deadline - _PAGE_S
        tuning = self._ledger.run.tuning
        assert tuning
        self._tuning = tuning
        self._searching, self._confirming = _two_plans(session.plan)
        most_bytes = tuning.max_memory_gib and tuning.max_memory_gib * GIB
        self._search = Search(self._space.stages, most_bytes)
        self._confirmations: dict[Candidate, Row] = {}
        session.on_progress = partial(self._report, session.on_progress)

    def run(self) -> None:
        self._take_up_earlier_rows()
        self._measure([EAGER], self._deadline)
        if self._search.rows[EAGER].status == "ok":
            self._fit_to(self._search.rows[EAGER])
            while not self._session.interrupted and (self._search_on() or self._confirm_best()):
                pass
        self._conclude()

    def _report(self, on_progress: OnProgress, news: Progress) -> None:
        """The runner knows only of one batch."""
        done = len(self._search.rows) + len(self._confirmations) + news.done
        left_s = max(0, self._deadline - time.monotonic())
        on_progress(replace(news, done=done, total=None, left_s=left_s))

    def _take_up_earlier_rows(self) -> None:
        earlier = (self._session.stored and self._session.stored.tuning) or Tuning()
        self._tuning.recipe = earlier.recipe
        candidates = list(dict.fromkeys(map(frozenset, earlier.tried.values())))
        plans = [self._plan_of(candidates, each) for each in (self._searching, self._confirming)]
        self._session.take_up(*plans)
        for plan in plans:
            for cell, candidate in zip(plan.cells, candidates, strict=True):
                if not self._ledger.forget_if_unmeasured(cell):
                    self._note(cell, candidate)

    def _fit_to(self, eager: Row) -> None:
        stages = self._search.stages
        if self._searching.settings.quality_limits and not eager.image:
            raise BenchError(f"{eager.workload} makes no picture, so it can have no quality limit")
        if self._tuning.max_memory_gib and not eager.peak_memory_bytes:
            raise BenchError("memory cannot be measured on this machine; leave max_memory out")
        if eager.model.get("random_weights") or not eager.pipeline:
            self._search.stages = {k: stage for k, stage in stages.items() if stage.kind != "cache"}
        names = ", ".join(self._search.stages) or "nothing, since no stage can run here"
        self._session.on_progress(Progress(message=f"Searching {names}."))

    def _search_on(self) -> bool:
        """Returns whether anything was worth the time. What wins must still be confirmed."""
        search, best = self._search, self._search.best()
        left_s = self._deadline - time.monotonic() - self._confirming_s(EAGER)
        # A lossy stack may fail its confirmation, and the next one needs its own.
        tries = 0 if not best else 1 + search.rows[best].lossy
        most_s = min(
            left_s - tries * self._confirming_s(best or EAGER), left_s / (1 + _CONFIRMING_FACTOR)
        )
        batch = [each for each in search.proposals() if search.expected_s(each) < most_s]
        if batch := batch[: len(self._session.slots)]:
            self._measure(batch, time.monotonic() + most_s)
        return bool(batch)

    def _confirm_best(self) -> bool:
        """Returns whether it failed, so that the search goes on."""
        if not (best := self._search.best()):
            return False
        if best not in self._confirmations:
            label = self._search.rows[best].label
            message = f"Confirming {label} on other prompts and seeds."
            self._session.on_progress(Progress(message=message))
            self._measure([EAGER, best], self._deadline, self._confirming)
        has_eager = self._confirmations[EAGER].status == "ok"
        return has_eager and self._confirmations[best].status not in _NO_FAULT

    def _confirming_s(self, candidate: Candidate) -> float:
        if candidate in self._confirmations:
            return 0
        return _CONFIRMING_FACTOR * self._search.expected_s(candidate)

    def _measure(self, batch: list[Candidate], deadline: float, like: Plan | None = None) -> None:
        plan = self._plan_of(batch, like or self._searching)
        pairs = list(zip(plan.cells, batch, strict=True))
        self._tuning.tried |= {cell.id: sorted(candidate) for cell, candidate in pairs}
        self._session.measure(plan, deadline)
        for cell, candidate in pairs:
            self._note(cell, candidate)

    def _plan_of(self, batch: Sequence[Candidate], like: Plan) -> Plan:
        return replace(like, cells=[Cell(like.cases[0], self._space.backend(c)) for c in batch])

    def _note(self, cell: Cell, candidate: Candidate) -> None:
        self._tuning.tried[cell.id] = sorted(candidate)
        row = self._ledger.row(cell)
        if cell.case is self._searching.cases[0]:
            self._search.record(candidate, row)
            return
        self._confirmations[candidate] = row
        if candidate and row.status not in _NO_FAULT:
            self._search.reject(candidate, row)

    def _conclude(self) -> None:
        tuning, search = self._tuning, self._search
        tuning.untried, tuning.recipe = search.untried(), None
        if (winner := self._winner()) is not None:
            row = self._confirmations[winner] if winner else search.rows[EAGER]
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
        """None if the budget, a fault or Ctrl-C left the question open."""
        search, rows = self._search, list(self._confirmations.values())
        confirmed = [
            each
            for each, row in self._confirmations.items()
            if each and is_confirmed(row, rows, self._tuning.max_memory_gib)
        ]
        if (winner := search.fastest(confirmed)) is not None:
            return winner
        if (best := search.best()) is None or self._session.interrupted:
            return None
        pair = [self._confirmations.get(each) for each in (EAGER, best)]
        is_settled = best == EAGER or all(row and row.status == "ok" for row in pair)
        return search.fastest([EAGER]) if is_settled else None


def _two_plans(plan: Plan) -> tuple[Plan, Plan]:
    """For the search, and for confirmations, which are a case of their own with another seed."""
    [case], settings = plan.cases, plan.settings
    searched, held_out = split_for_confirmation(settings, plan.quality)
    brief = replace(settings, repeats=1, warm_start=False, profile=False, resolutions=[])
    searching = replace(
        plan,
        config=replace(plan.config, run=replace(brief, keep_compiled=False)),
        quality=searched,
        tries_other_prompt_length=False,
    )
    seed = case.workload.options["seed"] + _SEED_OFFSET
    workload = replace(case.workload, options=case.workload.options | {"seed": seed})
    other = replace(case, workload=workload, swept={"seed": seed})
    thorough = replace(settings, generations=settings.generations or _CONFIRMING_GENERATIONS)
    confirming = replace(
        plan,
        config=replace(plan.config, run=thorough),
        cells=[Cell(other, plan.backends[0])],
        quality=held_out,
    )
    return searching, confirming
