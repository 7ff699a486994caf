"""The stopwatch, on a clock that only the timed work moves."""

import itertools
import random

import pytest
import torch

from bench_backends.core.worker.telemetry import Reading, mean_power_w
from bench_backends.core.worker.timing import TIGHT, Lap, Stopwatch, start_up_s, time_generations


def rig(durations):
    now, durations = [0.0], iter(durations)

    def work():
        now[0] += next(durations)

    return Stopwatch(torch.device("cpu"), clock=lambda: now[0]), work


def noisy(seconds, noise):
    rng = random.Random(0)
    return (seconds * rng.lognormvariate(0, noise) for _ in itertools.count())


def test_count_is_exact():
    stopwatch, work = rig(itertools.repeat(0.01))
    assert stopwatch.time_calls(work, 0.01, count=7).samples_ms == [10] * 7


def test_sampling_goes_on_until_the_interval_is_tight():
    counts = []
    for noise in (0.001, 0.03):
        stopwatch, work = rig(noisy(0.01, noise))
        timing = stopwatch.time_calls(work, 0.01, count=None)
        assert timing.estimate.relative_half_width <= TIGHT
        counts.append(len(timing.samples_ms))
    assert counts[0] < counts[1]


def test_sampling_gives_up_on_hopeless_noise_and_shows_it():
    stopwatch, work = rig(noisy(0.2, 0.5))
    timing = stopwatch.time_calls(work, 0.2, count=None)
    assert len(timing.samples_ms) <= 40
    assert timing.estimate.relative_half_width > 0.05


def test_slow_calls_still_get_enough_samples_for_an_interval():
    stopwatch, work = rig(itertools.repeat(30.0))
    assert len(stopwatch.time_calls(work, 30.0, count=None).samples_ms) == 6


@pytest.mark.parametrize(
    ("times_ms", "limits", "taken"),
    [
        ([5000, 5005], {}, 2),
        ([5000, 5050, 5020], {}, 3),
        ([100, 100, 100], {}, 3),
        ([3000, 3100, 2950, 3010, 3005], {}, 7),
        ([30_000, 40_000], {}, 3),
        ([100, 150], {"most": 4}, 4),
        ([100], {"count": 10, "most": 4}, 10),
    ],
)
def test_generations_go_on_until_within_two_percent_or_hopeless(times_ms, limits, taken):
    draw, limits = itertools.cycle(times_ms).__next__, {"count": None, "most": None} | limits
    timing = time_generations(draw, torch.device("cuda"), **limits)
    assert len(timing.samples_ms) == taken


def test_the_pace_is_that_of_the_end_of_the_load():
    stopwatch, work = rig(itertools.chain([0.01] * 20, itertools.repeat(0.02)))
    assert stopwatch.pace_ms(work) == pytest.approx(20)


def test_warm_up_outlasts_a_falling_clock():
    slowing = (min(0.06, 0.05 * 1.03**call) for call in itertools.count())
    stopwatch, work = rig(slowing)
    assert stopwatch.warm_up(work)[-1].per_call_s == pytest.approx(0.06)


def test_start_up_is_the_excess_of_slow_laps_only():
    assert start_up_s([Lap(10.1, 1), Lap(0.11, 1), Lap(1.4, 4)], steady_s=0.1) == pytest.approx(11)


def test_power_is_measured_between_ticks_of_the_energy_counter():
    # 700 W on a counter that ticks every 100 ms; the window starts and ends between ticks.
    readings = [Reading(ms / 1000, 1500, 1 + 70_000 * (ms // 100)) for ms in range(80, 440, 20)]
    assert mean_power_w(readings) == pytest.approx(700)
    assert mean_power_w(readings[:3]) is None
