"""A row's figures, from the outcomes of its workers."""

from dataclasses import replace

import pytest

from bench_backends.core.protocol import Outcome
from bench_backends.core.results.figures import Figures
from bench_backends.core.results.speedups import add_speedups
from bench_backends.core.running.rows import _add_figures
from support import pipeline_row, row, says, timed_targets, timing


def outcome(generation_ms, unet_ms=300, timer="wall", eager_step_ms=100):
    measured = Figures(
        step=replace(timing(unet_ms / 4), timer=timer),
        pipeline=timing(generation_ms),
        targets=timed_targets(unet=unet_ms),
        outside_targets_ms=generation_ms - unet_ms,
    )
    return Outcome(measured=measured, eager_step_ms=eager_step_ms, compile_s=10.0)


def built(*outcomes, name="a", eager_repeats=1):
    eager, made = row("eager", 1), row(name, 1)
    _add_figures(eager, [outcome(1000 + n, 400) for n in (0, 1, -1)][:eager_repeats])
    _add_figures(made, outcomes)
    add_speedups([eager, made])
    return made


def test_repeats_combine_into_medians():
    made = built(outcome(500, 300), outcome(502, 310), outcome(499, 290))
    assert (made.pipeline_speedup, made.speedup) == pytest.approx((2, 100 / 75))
    assert made.outside_targets_ms == 200
    assert made.targets["unet"].in_generation.repeat_medians_ms == [300, 310, 290]
    assert made.break_even_generations == 20


@pytest.mark.parametrize(("drift", "ends"), [(1.1, (2, 2.2)), (0.9, (1.8, 2))])
def test_drift_widens_a_speed_up_and_does_not_move_it(drift, ends):
    made = built(outcome(500, eager_step_ms=100 * drift))
    assert (made.pipeline_speedup, made.drift) == pytest.approx((2, drift))
    assert made.pipeline_speedup_ci95 == pytest.approx(ends, abs=0.01)


def test_repeats_on_both_sides_already_hold_the_drift():
    made = built(*(outcome(500 + n, eager_step_ms=110) for n in (0, 1, -1)), eager_repeats=3)
    assert made.pipeline_speedup_ci95 == pytest.approx((2, 2), abs=0.02)


def test_eager_is_exactly_as_fast_as_itself_and_a_variant_of_it_is_not():
    eager, variant = pipeline_row("eager", 1000), pipeline_row("eager", 1250, id="older")
    add_speedups([eager, variant])
    assert (eager.pipeline_speedup, eager.pipeline_speedup_ci95) == (1, (1, 1))
    assert variant.pipeline_speedup == 0.8


def test_without_eager_there_is_no_speed_up():
    rows = [row("eager", 100, status="failed", step=None), pipeline_row("a", 500)]
    add_speedups(rows)
    assert (rows[1].speedup, rows[1].pipeline_speedup, rows[1].baseline) == (None, None, None)


def test_a_step_from_within_a_generation_says_so():
    made = built(outcome(500), outcome(501, 301, timer="generation"))
    assert made.step.timer == "generation"
    [warning] = made.warnings
    assert says(warning, "speed-up", "within a generation", "clock")


def test_a_target_that_one_repeat_left_eager_is_not_called_compiled():
    first, second = outcome(500), outcome(501, 301)
    vars(second.measured.targets["unet"]).update(compiled=False, left_eager="it recompiles")
    target = built(first, second).targets["unet"]
    assert (target.compiled, target.left_eager) == (False, "it recompiles")
