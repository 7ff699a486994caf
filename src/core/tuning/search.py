"""Which stacks to measure next. It depends on nothing but the rows so far, so a search can resume.

Two assumptions keep it short. The stages' gains multiply, so only a stack that should beat the best
is run. And a further or bolder stage never mends a fault, so one fault rules out many stacks.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from statistics import median
from typing import NamedTuple

from ..contract.specs import KINDS, Kind
from ..results.comparison import Comparison, row_vs_eager
from ..results.model import CUT_SHORT, Choice, Row
from ..results.ranking import rankable, request_ms

Candidate = frozenset[Choice]
EAGER: Candidate = frozenset()

_USUAL_GAINS: dict[Kind, float] = {
    "pipeline": 1.1,
    "weights": 1.6,
    "attention": 1.15,
    "cache": 2,
    "compiler": 1.4,
}
"""They only order the first looks."""
_SHOWN_BY_A_COMPILER = ("weights", "attention")
"""Their gain is another where a compiler has fused their casts."""
_MARGIN = 1.03
"""What each stage or changed option must gain. Identical workers differ by almost as much."""
_FIRST_SCALE = 0.1
"""Of the declared compile costs, which are a large model's, until one has been measured."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    kind: Kind
    is_lossy: bool = False
    skips_work: bool = False
    compile_cost: float = 0
    strengths: int = 1
    alternatives: int = 0
    can_shrink: bool = False
    """It has one alternative more, which saves memory."""
    conflicts: frozenset[str] = frozenset()
    """The names of the stages that it cannot be stacked with."""


class _Proposal(NamedTuple):
    candidate: Candidate
    gain: float
    """What it may lead to, as a factor on the best so far."""


class _Effect(NamedTuple):
    gain: float
    added_bytes: int


class Search:
    def __init__(self, stages: Iterable[Stage], most_bytes: float | None = None) -> None:
        self.stages = {stage.name: stage for stage in stages}
        self.rows: dict[Candidate, Row] = {}
        self._most_bytes = most_bytes or math.inf
        self._faults: list[Candidate] = []
        """No stack that includes one of these is proposed."""
        self._rejected: set[Candidate] = set()

    def record(self, candidate: Candidate, row: Row) -> None:
        self.rows[candidate] = row
        if row.status in ("ok", *CUT_SHORT):
            return
        gentlest = frozenset(each._replace(strength=0) for each in candidate)
        is_by_strength = row.status == "inaccurate" or self._has_passed(gentlest)
        self._faults.append(candidate if is_by_strength else gentlest)

    def reject(self, candidate: Candidate, row: Row) -> None:
        """It failed its confirmation. Under another compiler, it would lose as much quality."""
        self._rejected.add(candidate)
        if row.status == "inaccurate":
            self._faults.append(fault := self._lossy_part(candidate) or candidate)
            self._rejected.update(each for each in self.rows if _includes(each, fault))

    def best(self) -> Candidate | None:
        return self.fastest(self.rows)

    def contenders(self) -> list[Candidate]:
        """Fastest first, the stacks that beat eager, and those too noisy to say that they don't."""
        ranked = sorted(self._allowed(self.rows), key=self.handicapped_ms)
        place = ranked.index(EAGER) if EAGER in ranked else len(ranked)
        behind = ranked[place + 1 :]
        return ranked[:place] + [c for c in behind if self.comparison(c) is Comparison.TOO_NOISY]

    def comparison(self, candidate: Candidate) -> Comparison:
        return row_vs_eager(self.rows[candidate])

    def unavailable(self) -> dict[str, str]:
        """The stages that refused this model even alone, with their reasons."""
        return {
            choice.name: row.reason or row.status
            for each, row in self.rows.items()
            if row.status == "unavailable" and len(each) == 1
            for choice in each
            if not any(choice.name in self._names(timed) for timed in self._timed())
        }

    def proposals(self) -> list[Candidate]:
        """Those that promise the most for their time come first."""
        best = self.fastest(c for c in self.rows if not any(each.alternatives for each in c))
        found = [*self._first_looks(), *self._combinations(best), *self._refinements(best)]
        found += self._shrunk()
        found.sort(key=lambda each: -math.log(each.gain) / self.expected_s(each.candidate))
        return list(dict.fromkeys(each.candidate for each in found))

    def expected_s(self, candidate: Candidate) -> float:
        """The life of its worker."""
        if candidate in self._timed():
            return self.rows[candidate].worker_s
        timed = [self.rows[each] for each in self._timed()]
        around_s = median(row.worker_s - (row.compile_s or 0) for row in timed)
        compile_s = {
            choice.name: row.compile_s or 0
            for each, row in self.rows.items()
            if row.step and len(each) == 1
            for choice in each
        }
        ratios = [
            seconds / self.stages[name].compile_cost
            for name, seconds in compile_s.items()
            if self.stages[name].kind == "compiler" and self.stages[name].compile_cost
        ]
        scale = median(ratios) if ratios else _FIRST_SCALE
        costs = (compile_s.get(c.name, scale * self.stages[c.name].compile_cost) for c in candidate)
        return max(around_s, 1) + sum(costs)

    def untried(self) -> list[str]:
        """The stages that no row has, and the most promising stack of which none was run."""
        tried = [
            self._names(each) for each, row in self.rows.items() if row.status not in CUT_SHORT
        ]
        stages = [name for name in self.stages if not any(name in names for names in tried)]
        pending = map(self._names, self.pending())
        stacks = ["+".join(names) for names in pending if len(names) > 1 and names not in tried]
        return stages + stacks[:1]

    def pending(self) -> list[Candidate]:
        """What a resumed search would measure: the rows that were cut short, then the proposals."""
        if EAGER not in self._timed():
            return []
        cut_short = [each for each, row in self.rows.items() if row.status in CUT_SHORT]
        return cut_short + self.proposals()

    def without(self, choice: Choice, within: Candidate) -> tuple[Row, Row] | None:
        """Two rows that differ only in this stage, as like that stack as any. The second has it."""
        if not (bases := self._bases(choice)):
            return None
        base = min(bases, key=lambda each: len(each ^ within))
        return self.rows[base], self.rows[base | {choice}]

    def _first_looks(self) -> Iterator[_Proposal]:
        """Each stage alone, up to the strength that the limits allow."""
        rivals: dict[tuple[Kind, bool], int] = defaultdict(int)
        looks = {name: self._look_at(stage) for name, stage in self.stages.items()}
        for name, look in looks.items():
            stage = self.stages[name]
            rivals[stage.kind, stage.is_lossy] += not look
        for name, look in looks.items():
            stage = self.stages[name]
            is_quantiser = stage.kind == "compiler" and stage.is_lossy
            usual = _USUAL_GAINS[stage.kind] * (_USUAL_GAINS["weights"] if is_quantiser else 1)
            if look:  # the second of a kind can add only what it has over the first
                yield _Proposal(look, usual ** (1 / (1 + 2 * rivals[stage.kind, stage.is_lossy])))

    def _look_at(self, stage: Stage) -> Candidate | None:
        alone = [_alone(stage.name, strength) for strength in range(stage.strengths)]
        if middle := self._bisect(alone):
            return middle
        allowed = [each for each in alone if not self._is_ruled_out(each)]
        if not allowed or stage.kind not in _SHOWN_BY_A_COMPILER:
            return None
        [choice] = allowed[-1]
        if any(map(self._is_compiled, self._bases(choice))):
            return None
        compilers = [
            each
            for each in self._timed()
            if len(each) == 1 and self._is_compiled(each) and not self._lossy_part(each)
            if self._is_open(each | {choice})
        ]
        return min(compilers, key=self._ms) | {choice} if compilers else None

    def _combinations(self, best: Candidate | None) -> Iterator[_Proposal]:
        hopes: dict[frozenset[str], list[tuple[float, Candidate]]] = defaultdict(list)
        predictions = dict(self._predictions())
        bar = 0 if best is None else predictions.get(best, _Effect(1, 0)).gain
        room = self._most_bytes - (self.rows[EAGER].peak_memory_bytes or 0)
        for candidate, (gain, added_bytes) in predictions.items():
            if gain > bar and added_bytes <= room and self._is_open(candidate):
                hopes[frozenset(each.name for each in candidate)].append((gain, candidate))
        for same_stages in hopes.values():
            same_stages.sort(key=lambda hope: (hope[0], _boldness(hope[1])))
            gain, boldest = same_stages[-1]
            # Quality is judged without the compiler first.
            unjudged = self._bisect([self._lossy_part(each) for _, each in same_stages])
            yield _Proposal(unjudged or boldest, gain / bar if bar else 1 + gain)

    def _predictions(self) -> Iterator[tuple[Candidate, _Effect]]:
        """For every stack of stages whose effect is known."""
        for is_compiled in (False, True):
            by_kind: dict[Kind, list[tuple[Choice, _Effect] | None]] = {k: [None] for k in KINDS}
            for stage in self.stages.values():
                for choice in (Choice(stage.name, each) for each in range(stage.strengths)):
                    if effect := self._effect(choice, is_compiled):
                        by_kind[stage.kind].append((choice, effect))
            by_kind["compiler"] = by_kind["compiler"][1:] if is_compiled else [None]
            for point in product(*by_kind.values()):
                effects = dict(filter(None, point))
                gain = math.prod(effect.gain / _MARGIN for effect in effects.values())
                added_bytes = sum(effect.added_bytes for effect in effects.values())
                yield frozenset(effects), _Effect(gain, added_bytes)

    def _effect(self, choice: Choice, is_compiled: bool) -> _Effect | None:
        """A strength that was not timed is given the benefit of the next bolder one that was."""
        stage = self.stages[choice.name]
        if self._is_ruled_out(frozenset({choice})):
            return None
        bolder = (choice._replace(strength=n) for n in range(choice.strength, stage.strengths))
        pairs = [(base, each) for each in bolder for base in self._bases(each)]
        if not pairs:
            return None
        if stage.kind in _SHOWN_BY_A_COMPILER:
            pairs = [pair for pair in pairs if self._is_compiled(pair[0]) == is_compiled] or pairs
        base, timed = min(pairs, key=lambda pair: (pair[1].strength, len(pair[0])))
        before, after = (self.rows[each].peak_memory_bytes or 0 for each in (base, base | {timed}))
        return _Effect(self._ms(base) / self._ms(base | {timed}), after - before)

    def _refinements(self, plain: Candidate | None) -> Iterator[_Proposal]:
        """The best stack with one option changed, and without each of its stages."""
        if not plain:
            return
        best = self.fastest(each for each in self.rows if _plain(each) == plain) or plain
        changed_ones = (c for each in self.rows if _plain(each) == plain for c in each)
        tried = {(choice.name, number) for choice in changed_ones for number in choice.alternatives}
        for choice in sorted(best):
            rest = best - {choice}
            for number in range(self.stages[choice.name].alternatives):
                changed = rest | {choice._replace(alternatives=(*choice.alternatives, number))}
                if (choice.name, number) not in tried and self._is_open(changed):
                    yield _Proposal(changed, _MARGIN**2)
            if self._is_open(rest):
                yield _Proposal(rest, _MARGIN)

    def _shrunk(self) -> Iterator[_Proposal]:
        """The stacks that only their memory keeps from being the best."""
        best_ms = math.inf if (best := self.best()) is None else self._ms(best)
        for each, row in self.rows.items():
            is_too_large = (row.peak_memory_bytes or 0) > self._most_bytes
            if row.status == "ok" and is_too_large and self._ms(each) < best_ms:
                for choice in each:
                    stage = self.stages[choice.name]
                    numbers = tuple(sorted({*choice.alternatives, stage.alternatives}))
                    smaller = each - {choice} | {choice._replace(alternatives=numbers)}
                    if stage.can_shrink and self._is_open(smaller):
                        yield _Proposal(smaller, 1 + self._ms(EAGER) / self._ms(each))

    def _bisect(self, gentlest_first: Sequence[Candidate]) -> Candidate | None:
        """The middle one of those whose quality does not follow from any row's."""
        unknown = [c for c in gentlest_first if self._is_open(c) and not self._has_passed(c)]
        return unknown[len(unknown) // 2] if unknown else None

    def _has_passed(self, part: Candidate) -> bool:
        return any(row.status == "ok" and _includes(each, part) for each, row in self.rows.items())

    def fastest(self, candidates: Iterable[Candidate]) -> Candidate | None:
        return min(self._allowed(candidates), key=self.handicapped_ms, default=None)

    def _allowed(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        within_limits = {
            each: row
            for each in candidates
            if (row := self.rows[each]).status == "ok" and each not in self._rejected
            if (row.peak_memory_bytes or 0) <= self._most_bytes
        }
        ranked = {row.id for row in rankable([*within_limits.values()])}
        return [each for each, row in within_limits.items() if row.id in ranked]

    def handicapped_ms(self, candidate: Candidate) -> float:
        """A stage earns its place by a margin, and not by a machine that had become quicker."""
        parts = sum(1 + len(each.alternatives) for each in candidate)
        return self._ms(candidate) * _MARGIN**parts / min(1, self.rows[candidate].drift or 1)

    def _is_open(self, candidate: Candidate) -> bool:
        stages = [self.stages[each.name] for each in candidate]
        return not (
            candidate in self.rows
            or any(a.name in b.conflicts for a, b in combinations(stages, 2))
            or self._is_ruled_out(candidate)
        )

    def _is_ruled_out(self, candidate: Candidate) -> bool:
        return any(_includes(candidate, fault) for fault in self._faults)

    def _names(self, candidate: Candidate) -> list[str]:
        names = (each.name for each in candidate)
        return sorted(names, key=lambda name: KINDS.index(self.stages[name].kind))

    def _timed(self) -> list[Candidate]:
        return [candidate for candidate, row in self.rows.items() if row.step]

    def _bases(self, choice: Choice) -> list[Candidate]:
        """The stacks that were timed both with and without it."""
        timed = self._timed()
        return [each - {choice} for each in timed if choice in each and each - {choice} in timed]

    def _ms(self, candidate: Candidate) -> float:
        return request_ms(self.rows[candidate])

    def _is_compiled(self, candidate: Candidate) -> bool:
        return any(self.stages[each.name].kind == "compiler" for each in candidate)

    def _lossy_part(self, candidate: Candidate) -> Candidate:
        return frozenset(each for each in candidate if self.stages[each.name].is_lossy)


def _alone(name: str, strength: int = 0) -> Candidate:
    return frozenset({Choice(name, strength)})


def _plain(candidate: Candidate) -> Candidate:
    return frozenset(each._replace(alternatives=()) for each in candidate)


def _boldness(candidate: Candidate) -> int:
    return sum(each.strength for each in candidate)


def _includes(whole: Candidate, part: Candidate) -> bool:
    """Whether it has all those stages, each at least as bold and with the same changes."""
    return all(
        any(
            own.name == other.name
            and own.strength >= other.strength
            and set(own.alternatives) >= set(other.alternatives)
            for own in whole
        )
        for other in part
    )
