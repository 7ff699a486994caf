"""Whether one time is faster than another, slower, tied with it, or too noisy to say.

Times are compared as they were measured. Drift can cast doubt on a lead, and never makes one.
"""

from collections.abc import Callable
from enum import Enum, auto
from statistics import median
from typing import NamedTuple

from ..perf_env_vars import affects_eager, affects_speed
from .combine import total_time
from .figures import Figures, Timing
from .model import Row
from .stats import Estimate, differ, ratio

SINGLE_PROCESS_FLOOR = 0.02
"""Identical processes differ by this much, which no interval from inside one of them shows."""

WIDEST_TIE = 0.10
"""An interval that leaves room for a larger difference than this shows no tie."""

_MANY_TIMES = 3
_EQUAL = Estimate(1, 1, 1)


class Comparison(Enum):
    FASTER = auto()
    SLOWER = auto()
    TIED = auto()
    TOO_NOISY = auto()


class Pair(NamedTuple):
    """A row's time, and the same time of a rival."""

    own: Timing
    rival: Timing

    @property
    def has_repeats(self) -> bool:
        """Their intervals then include the drift between processes."""
        return all(len(timing.repeat_medians_ms) > 1 for timing in self)

    def speedup(self, drift: float | None) -> Estimate:
        """Its interval reaches as far as it would be without the drift."""
        value, low, high = ratio(self.rival.estimate, self.own.estimate)
        factor = 1 if self.has_repeats else drift or 1
        return Estimate(value, low * min(factor, 1), high * max(factor, 1))


def compare_rows(row: Row, other: Row) -> Comparison:
    """By the time of a request, and where that ties, by the time in the targets."""
    return _breaking_ties(compare_generations(row, other), lambda: compare_targets(row, other))


def compare_generations(row: Row, other: Row) -> Comparison:
    return _standing(generations_of(row, other), drift_between(row, other))


def compare_targets(row: Row, other: Row) -> Comparison:
    return _standing(_in_targets(row, other), drift_between(row, other))


def row_vs_eager(row: Row) -> Comparison:
    return _breaking_ties(generation_vs_eager(row), lambda: targets_vs_eager(row))


def generation_vs_eager(row: Row) -> Comparison:
    return _standing(generations_of(row, row.baseline or Figures()), row.drift)


def targets_vs_eager(row: Row) -> Comparison:
    return _standing(_in_targets(row, row.baseline or Figures()), row.drift)


def step_vs_eager(row: Row) -> Comparison:
    return _standing(_pair(row.step, (row.baseline or Figures()).step), row.drift)


def generations_of(own: Figures, rival: Figures) -> Pair | None:
    """Like with like: on new lengths only if both take them, and for a plain module its step."""
    return (
        _pair(own.new_length, rival.new_length)
        or _pair(own.pipeline, rival.pipeline)
        or _pair(own.step, rival.step)
    )


def step_speedup(row: Row) -> Estimate | None:
    return Estimate(row.speedup, *row.speedup_ci95) if row.speedup and row.speedup_ci95 else None


def pipeline_speedup(row: Row) -> Estimate | None:
    value, interval = row.pipeline_speedup, row.pipeline_speedup_ci95
    return Estimate(value, *interval) if value and interval else None


def drift_between(row: Row, other: Row) -> float | None:
    """How many times as slow the machine was for this row. None if eager cannot show that."""
    if not (row.eager_step_ms and other.eager_step_ms) or software(row) != software(other):
        return None
    return median(row.eager_step_ms) / median(other.eager_step_ms)


def software(row: Row) -> tuple[object, ...]:
    """Equal for rows whose workers run the same eager. Any variable but a compiler's may count."""
    keys = ("torch", "diffusers", "device", "interpreter")
    variables = frozenset(
        (name, value)
        for name, value in row.environment.get("own_variables", {}).items()
        if affects_eager(name) or not affects_speed(name)
    )
    return (variables, *(row.environment.get(key) for key in keys))


def _breaking_ties(comparison: Comparison, by_targets: Callable[[], Comparison]) -> Comparison:
    if comparison is Comparison.TIED and (finer := by_targets()) is not Comparison.TOO_NOISY:
        return finer
    return comparison


def _pair(own: Timing | None, rival: Timing | None) -> Pair | None:
    return Pair(own, rival) if own and rival else None


def _in_targets(own: Figures, rival: Figures) -> Pair | None:
    """The total of the targets that both have timed in their generations, or else the step."""
    pairs = [
        pair
        for name, target in own.targets.items()
        if name in rival.targets
        and (pair := _pair(target.in_generation, rival.targets[name].in_generation))
    ]
    if not pairs:
        return _pair(own.step, rival.step)
    return Pair(*map(total_time, zip(*pairs, strict=True)))


def _standing(pair: Pair | None, drift: float | None) -> Comparison:
    """A lead must hold both as it was measured and with the drift divided out."""
    if pair is None:
        return Comparison.TOO_NOISY
    lead = _lead(pair, 1)
    if lead and (pair.has_repeats or _lead(pair, drift or 1) is lead):
        return lead
    gain = pair.speedup(drift)
    return (
        Comparison.TIED if max(gain.high, 1 / gain.low) <= 1 + WIDEST_TIE else Comparison.TOO_NOISY
    )


def _lead(pair: Pair, drift: float) -> Comparison | None:
    gain = Estimate(*(each * drift for each in ratio(pair.rival.estimate, pair.own.estimate)))
    is_clear = differ(gain, _EQUAL, floor=0 if pair.has_repeats else SINGLE_PROCESS_FLOOR)
    own, rival = [ms / drift for ms in pair.own.samples_ms], pair.rival.samples_ms
    # Two or three samples give a t interval so wide that it can hide any difference.
    if min(len(own), len(rival)) > 1:
        is_clear |= gain.value >= _MANY_TIMES and max(own) < min(rival)
        is_clear |= gain.value <= 1 / _MANY_TIMES and min(own) > max(rival)
    if not is_clear:
        return None
    return Comparison.FASTER if gain.value > 1 else Comparison.SLOWER
