"""Whether one time is faster than another, slower, tied with it, or too noisy to say."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from statistics import median

from ..perf_env_vars import affects_eager
from .combine import total_time
from .model import Figures, Row, Timing
from .stats import Estimate, covering, differ, median_estimate, ratio

SINGLE_PROCESS_FLOOR = 0.02
"""Identical processes differ by this much, which no interval from inside one of them shows."""

WIDEST_TIE = 0.10
"""An interval that leaves room for a larger difference than this shows no tie."""

_MANY_TIMES = 3
_EQUAL = Estimate(1, 1, 1)


class Standing(Enum):
    FASTER = auto()
    SLOWER = auto()
    TIED = auto()
    TOO_NOISY = auto()


def compare_rows(row: Row, other: Row) -> Standing:
    """By generation time, and where that ties, by the time in the targets."""
    standing = compare_generations(row, other)
    return _tie_broken(compare_targets(row, other)) if standing is Standing.TIED else standing


def compare_generations(row: Row, other: Row) -> Standing:
    """A plain module has no generation, and its step stands in."""
    if not (row.pipeline and other.pipeline):
        return _compare_steps(row, other)
    own, others = (each.baseline and each.baseline.pipeline for each in (row, other))
    if own and others and own.samples_ms != others.samples_ms:
        gain = _quotient(pipeline_speedup(row), pipeline_speedup(other))
    else:  # a shared copy of eager's generations cannot show drift
        gain = _net_of_step_drift(row, other, row.pipeline, other.pipeline)
    return _across_workers(row, other, row.pipeline, other.pipeline, gain)


def compare_targets(row: Row, other: Row) -> Standing:
    if not (times := _target_times(row, other)):
        return _compare_steps(row, other)
    return _across_workers(row, other, *times, _net_of_step_drift(row, other, *times))


def against_own_eager(row: Row) -> Standing:
    """As `compare_rows`, with the row's own baseline."""
    standing = own_generation(row)
    return _tie_broken(own_targets(row)) if standing is Standing.TIED else standing


def own_generation(row: Row) -> Standing:
    eager = row.baseline and row.baseline.pipeline
    if not (eager and row.pipeline):
        return own_step(row)
    gain = ratio(eager.estimate, row.pipeline.estimate)
    return _standing(gain, _floor_against(eager, row), row.pipeline, eager)


def own_targets(row: Row) -> Standing:
    if not (row.baseline and row.baseline.pipeline and (times := _target_times(row, row.baseline))):
        return own_step(row)
    own, eager = times
    # They may be an earlier worker's, and only the generation's interval covers the drift since.
    gain = ratio(covering(eager.estimate, row.baseline.pipeline.estimate), own.estimate)
    return _standing(gain, _floor_against(row.baseline.pipeline, row))


def own_step(row: Row) -> Standing:
    if not (gain := step_speedup(row)):
        return Standing.TOO_NOISY
    eager = row.baseline.step if row.baseline else None
    return _standing(gain, noise_floor(row), row.step, eager)


def step_speedup(row: Row) -> Estimate | None:
    return Estimate(row.speedup, *row.speedup_ci95) if row.speedup and row.speedup_ci95 else None


def pipeline_speedup(row: Row) -> Estimate | None:
    value, interval = row.pipeline_speedup, row.pipeline_speedup_ci95
    return Estimate(value, *interval) if value and interval else None


def noise_floor(*rows: Row) -> float:
    """The smallest relative difference between these rows that can be believed."""
    # With repeats, their intervals already include the drift between processes.
    return 0 if all(row.repeats > 1 for row in rows) else SINGLE_PROCESS_FLOOR


def software(row: Row) -> tuple[object, ...]:
    """Equal for rows whose workers run the same eager."""
    keys = ("torch", "diffusers", "device", "interpreter")
    own = row.environment.get("own_variables", {})
    variables = frozenset(item for item in own.items() if affects_eager(item[0]))
    return (variables, *(row.environment.get(key) for key in keys))


def _tie_broken(targets: Standing) -> Standing:
    return Standing.TIED if targets is Standing.TOO_NOISY else targets


def _floor_against(eager: Timing, row: Row) -> float:
    """Repeats that share one copy of eager's generations have seen only one eager process."""
    return noise_floor(row) if len(eager.repeat_medians_ms) > 1 else SINGLE_PROCESS_FLOOR


def _compare_steps(row: Row, other: Row) -> Standing:
    if not (row.step and other.step):
        return Standing.TOO_NOISY
    gain = _quotient(step_speedup(row), step_speedup(other))
    return _across_workers(row, other, row.step, other.step, gain)


def _target_times(first: Figures, second: Figures) -> tuple[Timing, Timing] | None:
    """Of each, the total of the targets that both have timed in their generations."""
    pairs = [
        (target.in_generation, theirs)
        for name, target in first.targets.items()
        if target.in_generation
        and name in second.targets
        and (theirs := second.targets[name].in_generation)
    ]
    if not pairs:
        return None
    return total_time([own for own, _ in pairs]), total_time([theirs for _, theirs in pairs])


def _net_of_step_drift(row: Row, other: Row, time: Timing, others: Timing) -> Estimate | None:
    eager, other_eager = (each.baseline and each.baseline.step for each in (row, other))
    if not (eager and other_eager):
        return None
    return ratio(ratio(others.estimate, time.estimate), ratio(other_eager.estimate, eager.estimate))


def _quotient(top: Estimate | None, bottom: Estimate | None) -> Estimate | None:
    return ratio(top, bottom) if top and bottom else None


def _across_workers(
    row: Row, other: Row, time: Timing, others: Timing, net_of_drift: Estimate | None
) -> Standing:
    gain, floor = ratio(others.estimate, time.estimate), noise_floor(row, other)
    standing = _standing(gain, floor, time, others)
    is_lead = standing in (Standing.FASTER, Standing.SLOWER)
    if not (is_lead and floor and net_of_drift) or software(row) != software(other):
        return standing
    # Drift moves a worker's eager too, so a real lead remains when that is divided out.
    if _standing(net_of_drift, floor, time, others) is standing:
        return standing
    return Standing.TIED if _is_close(gain) and _is_close(net_of_drift) else Standing.TOO_NOISY


def _standing(
    gain: Estimate, floor: float, time: Timing | None = None, others: Timing | None = None
) -> Standing:
    """`gain` is `others` over `time`."""
    # Two or three samples give a t interval so wide that it can hide any difference.
    is_obvious = (gain.value >= _MANY_TIMES and _lies_below(time, others)) or (
        gain.value <= 1 / _MANY_TIMES and _lies_below(others, time)
    )
    if is_obvious or differ(gain, _EQUAL, floor=floor):
        return Standing.FASTER if gain.value > 1 else Standing.SLOWER
    return Standing.TIED if _is_close(gain) else Standing.TOO_NOISY


def _is_close(gain: Estimate) -> bool:
    return max(gain.high, 1 / gain.low) <= 1 + WIDEST_TIE


def _lies_below(low: Timing | None, high: Timing | None) -> bool:
    """Whether every sample of one is below every sample of the other, whatever the drift."""
    if not (low and high and _are_several(low.samples_ms) and _are_several(high.samples_ms)):
        return False
    return max(low.samples_ms) * _drift(low) < min(high.samples_ms) / _drift(high)


def _are_several(samples: Sequence[float]) -> bool:
    return len(samples) > 1 and min(samples) > 0


def _drift(timing: Timing) -> float:
    """The factor by which a copy's interval was stretched beyond what its samples give."""
    if len(timing.repeat_medians_ms) > 1:
        return 1
    centre = median(timing.samples_ms)
    bounds = zip(timing.ci95_ms, median_estimate(timing.samples_ms).interval, strict=True)
    excess = max(
        math.log(given / centre) ** 2 - math.log(own / centre) ** 2 for given, own in bounds
    )
    return math.exp(math.sqrt(max(0, excess)))
