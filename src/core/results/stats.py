"""Medians, ratios and their 95 % intervals."""

import math
from collections.abc import Sequence
from statistics import NormalDist, geometric_mean, median, stdev, variance
from typing import NamedTuple

SMALLEST_RANK_INTERVAL = 6
"""Below this many samples, even their whole range covers the median less than 95 % of the time."""

_Z = NormalDist().inv_cdf(0.975)
_STUDENT_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)
_MEDIAN_TO_MEAN_ERROR = math.sqrt(math.pi / 2)


class Estimate(NamedTuple):
    """A positive quantity and its 95 % interval."""

    value: float
    low: float
    high: float

    @property
    def interval(self) -> tuple[float, float]:
        return self.low, self.high

    @property
    def relative_half_width(self) -> float:
        return (self.high - self.low) / 2 / self.value


def median_estimate(samples: Sequence[float]) -> Estimate:
    """The median of two or more samples, with an interval from their order statistics."""
    ordered = sorted(samples)
    if len(ordered) < SMALLEST_RANK_INTERVAL:
        return _student_estimate(ordered)
    rank = _rank_of_bound(len(ordered))
    return Estimate(median(ordered), ordered[rank], ordered[-1 - rank])


def ratio(top: Estimate, bottom: Estimate) -> Estimate:
    """The ratio of two independent estimates. Their log errors add in quadrature."""
    value = top.value / bottom.value
    down = math.hypot(math.log(top.value / top.low), math.log(bottom.high / bottom.value))
    up = math.hypot(math.log(top.high / top.value), math.log(bottom.value / bottom.low))
    return Estimate(value, value * math.exp(-down), value * math.exp(up))


def across_processes(estimates: Sequence[Estimate]) -> Estimate:
    """Combine one estimate from each process, so that the interval includes their drift.

    Samples within a process share its luck, so each process counts as one observation.
    """
    if len(estimates) == 1:
        return estimates[0]
    between = _student_estimate([estimate.value for estimate in estimates])
    # Processes can agree by chance more closely than any of them was measured.
    within = median(math.log(e.high / e.low) / 2 for e in estimates) / math.sqrt(len(estimates))
    return Estimate(
        between.value,
        min(between.low, between.value * math.exp(-within)),
        max(between.high, between.value * math.exp(within)),
    )


def ratio_of_means(top: Sequence[float], bottom: Sequence[float]) -> Estimate:
    """Of two sets of independent observations, by Welch's t on their logarithms."""
    sides = [(variance(map(math.log, side)) / len(side), len(side) - 1) for side in (top, bottom)]
    total = sum(part for part, _ in sides)
    degrees = total**2 / sum(part**2 / count for part, count in sides) if total else 1
    value = geometric_mean(top) / geometric_mean(bottom)
    factor = math.exp(_student_t(max(1, int(degrees + 1e-9))) * math.sqrt(total))
    return Estimate(value, value / factor, value * factor)


def widened(estimate: Estimate, share: float) -> Estimate:
    """With a further independent error, of up to that share either way."""
    return ratio(estimate, Estimate(1, 1 / (1 + share), 1 + share))


def spread(*values: float) -> float:
    """The share by which the largest exceeds the smallest."""
    return max(values) / min(values) - 1


def differ(first: Estimate, second: Estimate, *, floor: float = 0) -> bool:
    """Whether two estimates differ beyond their intervals, and by at least the share `floor`."""
    quotient = ratio(first, second)
    beyond_floor = max(quotient.value, 1 / quotient.value) - 1 >= floor
    return beyond_floor and not quotient.low <= 1 <= quotient.high


def _student_estimate(values: Sequence[float]) -> Estimate:
    """For a few values, assume that their logarithms are normal."""
    count = len(values)
    # The median of two values is their mean; of more, it is the noisier estimate.
    inefficiency = _MEDIAN_TO_MEAN_ERROR if count > 2 else 1
    error = inefficiency * stdev(map(math.log, values)) / math.sqrt(count)
    factor = math.exp(_student_t(count - 1) * error)
    centre = median(values)
    return Estimate(centre, centre / factor, centre * factor)


def _student_t(degrees: int) -> float:
    if degrees <= len(_STUDENT_T):
        return _STUDENT_T[degrees - 1]
    # Fisher's expansion, within 0.002 from here on.
    return _Z + (_Z**3 + _Z) / (4 * degrees) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * degrees**2)


def _rank_of_bound(count: int) -> int:
    """The highest zero-based rank with at most a 2.5 % chance of lying above the true median."""
    outcomes, tail, ways = 2**count, 0, 1
    for rank in range(count):
        tail += ways
        if tail * 40 > outcomes:
            return rank - 1
        ways = ways * (count - rank) // (rank + 1)
    raise AssertionError("the tail reaches every outcome")
