import math
import random

import pytest

from bench_backends.core.results.stats import (
    Estimate,
    across_processes,
    differ,
    median_estimate,
    ratio,
)

TRIALS = 2000


def covers(estimate, truth):
    return estimate.low <= truth <= estimate.high


@pytest.mark.parametrize(
    ("count", "ranks"), [(6, (1, 6)), (10, (2, 9)), (20, (6, 15)), (100, (40, 61))]
)
def test_interval_uses_the_textbook_order_statistics(count, ranks):
    assert median_estimate(range(count, 0, -1)) == ((count + 1) / 2, *ranks)


@pytest.mark.parametrize("count", [2, 3, 5, 6, 20, 50])
def test_interval_covers_the_true_median(count):
    rng = random.Random(count)
    draws = ([rng.lognormvariate(0, 0.1) for _ in range(count)] for _ in range(TRIALS))
    coverage = sum(covers(median_estimate(draw), 1) for draw in draws) / TRIALS
    assert 0.935 < coverage < 0.99


@pytest.mark.parametrize("repeats", [2, 3, 5, 15])
def test_repeats_cover_drift_that_one_process_cannot_see(repeats):
    rng = random.Random(repeats)

    def process():
        drift = rng.lognormvariate(0, 0.02)
        return median_estimate([drift * rng.lognormvariate(0, 0.002) for _ in range(10)])

    runs = [[process() for _ in range(repeats)] for _ in range(TRIALS // 2)]
    assert sum(covers(run[0], 1) for run in runs) / len(runs) < 0.2
    assert 0.93 < sum(covers(across_processes(run), 1) for run in runs) / len(runs) < 0.995


def test_repeats_that_agree_by_chance_keep_their_own_uncertainty():
    assert across_processes([Estimate(100, 90, 110)] * 4).relative_half_width > 0.04


def test_ratio_adds_relative_errors_in_quadrature():
    top = Estimate(200, 200 * math.exp(-0.03), 200 * math.exp(0.03))
    bottom = Estimate(100, 100 * math.exp(-0.04), 100 * math.exp(0.04))
    assert ratio(top, bottom) == pytest.approx((2, 2 * math.exp(-0.05), 2 * math.exp(0.05)))


def test_difference_must_pass_both_the_intervals_and_the_floor():
    base, near = Estimate(100, 99.9, 100.1), Estimate(101, 100.9, 101.1)
    assert differ(base, near)
    assert not differ(base, near, floor=0.02)
    assert not differ(base, Estimate(110, 95, 125))
