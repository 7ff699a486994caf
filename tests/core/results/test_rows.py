"""A row's figures, from the outcomes of its workers."""

from dataclasses import replace

import pytest

from bench_backends.core.protocol import Outcome
from bench_backends.core.results.model import Figures
from bench_backends.core.running.rows import _add_figures
from support import row, sampled, timed_targets, timing


def outcome(generation_ms, eager, unet_ms=300, timer="wall"):
    measured = Figures(
        step=replace(timing(unet_ms / 4), timer=timer),
        pipeline=timing(generation_ms),
        targets=timed_targets(unet=unet_ms),
        outside_targets_ms=generation_ms - unet_ms,
    )
    baseline = Figures(step=timing(100), pipeline=eager)
    return Outcome(baseline=baseline, measured=measured, compile_s=10.0, pipeline_flops=7000)


def built(*outcomes, name="a"):
    made = row(name, 1)
    _add_figures(made, outcomes)
    return made


def test_repeats_combine_into_medians():
    eager = sampled(999, 1000, 1001)
    made = built(outcome(500, eager, 300), outcome(502, eager, 310), outcome(499, eager, 290))
    assert (made.pipeline_speedup, made.speedup) == pytest.approx((2, 100 / 75))
    assert (made.outside_targets_ms, made.pipeline_flops) == (200, 7000)
    assert made.targets["unet"].in_generation.repeat_medians_ms == [300, 310, 290]
    assert made.break_even_generations == 20


@pytest.mark.parametrize("fresh", [[], [timing(1001), timing(999)]])
def test_repeats_that_share_eagers_generations_keep_their_widest_interval(fresh):
    copies = [timing(1000, half_width) for half_width in (0.02, 0.08, 0.03)]
    made = built(*(outcome(500 + n / 10, eager) for n, eager in enumerate(copies + fresh)))
    assert made.baseline.pipeline.ci95_ms == pytest.approx((920, 1080))
    assert len(made.baseline.pipeline.samples_ms) == 1 + len(fresh)
    low, high = (end / made.pipeline_speedup for end in made.pipeline_speedup_ci95)
    assert (low, high) == pytest.approx((0.92, 1.08), abs=1e-3)
    assert (low <= 0.92, high >= 1.08) == (True, True)


def test_eager_is_exactly_as_fast_as_itself():
    made = built(outcome(1000, timing(1000)), name="eager")
    assert (made.pipeline_speedup, made.pipeline_speedup_ci95) == (1, (1, 1))


def test_a_step_from_within_a_generation_says_so():
    made = built(outcome(500, timing(1000)), outcome(501, timing(1000), 301, timer="generation"))
    assert made.step.timer == "generation"
    assert made.warnings == [
        "its step's speed-up compares a time from within a generation with one by the clock"
    ]


def test_a_target_that_one_repeat_left_eager_is_not_called_compiled():
    first, second = outcome(500, timing(1000)), outcome(501, timing(1000), 301)
    vars(second.measured.targets["unet"]).update(compiled=False, left_eager="it recompiles")
    target = built(first, second).targets["unet"]
    assert (target.compiled, target.left_eager) == (False, "it recompiles")
