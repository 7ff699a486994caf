"""Pipelines rank by their generations, then by the time in their targets."""

from dataclasses import replace

import pytest

from bench_backends.core.results.combine import total_time
from bench_backends.core.results.comparison import Comparison, generation_vs_eager, row_vs_eager
from bench_backends.core.results.figures import NewShape
from bench_backends.core.results.model import Ranking
from bench_backends.core.results.ranking import rank, winner
from bench_backends.core.results.speedups import add_speedups, break_even
from support import decide, pipeline_row, run_of, sampled, says, timing

EAGER = pipeline_row("eager", 1000, inside={"unet": 400})


def deployed(*rows):
    verdict = decide(rows)
    found = (winner(ranking, rows) for ranking in (verdict.lossless, verdict.lossy))
    return [row.label for row in found if row]


def test_a_faster_step_loses_to_a_faster_generation():
    quick_step = pipeline_row("a", 900, step_ms=10, inside={"unet": 40})
    verdict = decide([EAGER, quick_step, pipeline_row("b", 800, step_ms=90, inside={"unet": 360})])
    assert verdict.lossless == Ranking(fastest="b", ties=[])
    assert says(verdict.text, "lossless", "b", "0.8 s", "generation", "1.25x", "10 s")
    assert not says(verdict.text, "tied")


def test_targets_that_both_rows_have_decide_a_tie():
    first = pipeline_row("a", 800, step_ms=50, inside={"unet": 200, "decode": 150})
    second = pipeline_row("b", 805, step_ms=60, inside={"unet": 240, "decode": 60, "text": 200})
    verdict = decide([EAGER, first, second])
    assert verdict.lossless == Ranking(fastest="b", ties=[])
    assert says(verdict.text, "b", "tied", "less time", "targets")


def test_the_step_decides_a_tie_in_a_run_without_times_in_targets():
    rows = [pipeline_row("a", 800, step_ms=60), pipeline_row("b", 805, step_ms=50)]
    assert decide(rows).lossless == Ranking(fastest="b", ties=[])


def test_a_chain_of_ties_does_not_carry_a_slower_generation_to_the_lead():
    times = {"a": (800, 300), "b": (812, 200), "c": (824, 100)}
    rows = [pipeline_row(name, ms, inside={"unet": unet}) for name, (ms, unet) in times.items()]
    assert decide(rows).lossless == Ranking(fastest="b", ties=[])


def test_a_rough_quickest_row_does_not_either():
    rows = [
        pipeline_row("a", timing(800, half_width=0.04), inside={"unet": 300}),
        pipeline_row("b", 801, inside={"unet": 300}),
        pipeline_row("c", 825, inside={"unet": 100}),
    ]
    assert decide(rows).lossless == Ranking(fastest="a", ties=["b"])


def test_targets_do_not_decide_between_generations_that_are_too_noisy():
    noisy = pipeline_row("a", timing(900, half_width=0.4), step_ms=25, inside={"unet": 100})
    verdict = decide([EAGER, noisy])
    assert verdict.lossless == Ranking(fastest="a", ties=[], too_noisy=["eager"])
    assert says(verdict.text, "No lossless", "eager", "1 s", "too noisy", "a is faster", "eager")
    assert deployed(EAGER, noisy) == []


def test_eager_is_not_called_unbeaten_because_the_quickest_row_is_noisy():
    rows = [EAGER, pipeline_row("a", timing(700, half_width=0.6)), pipeline_row("b", 800)]
    assert decide(rows).text.startswith("The fastest lossless backend is a")
    assert says(decide(rows).text, "too noisy", "a is faster", "b", "eager")


@pytest.mark.parametrize(
    ("generation", "unet_ms", "wins", "ending"),
    [
        (800, 200, True, "It has an error of 0.01."),
        (995, 380, True, "less time in the targets."),
        (995, 399, False, " a and eager are tied."),
        (timing(800, half_width=0.5), 200, False, "whether a is faster than eager."),
        (1200, 200, False, "The fastest lossy backend, a, is slower than eager."),
    ],
)
def test_a_lossy_row_must_beat_eager_too(generation, unet_ms, wins, ending):
    lossy = pipeline_row("a", generation, inside={"unet": unet_ms}, lossy=True)
    assert decide([EAGER, lossy]).text.endswith(ending)
    assert deployed(EAGER, lossy) == ["a"] * wins
    assert deployed(EAGER, replace(lossy, lossy=False)) == ["a"] * wins


@pytest.mark.parametrize(
    ("samples_ms", "comparison"),
    [
        ((300, 420), Comparison.SLOWER),
        ((1, 2), Comparison.FASTER),
        ((15, 25), Comparison.TOO_NOISY),
        ((11, 700), Comparison.TOO_NOISY),
    ],
)
def test_samples_far_apart_need_no_interval(samples_ms, comparison):
    eager = sampled(8, 13)
    measured = pipeline_row("a", sampled(*samples_ms), eager=eager)
    assert measured.pipeline_speedup_ci95[0] < 1 < measured.pipeline_speedup_ci95[1]
    assert generation_vs_eager(measured) is comparison
    assert (break_even(measured) is not None) == (comparison is Comparison.FASTER)
    ranking = decide([pipeline_row("eager", eager, eager=eager), measured]).lossless
    assert (ranking.ties, bool(ranking.too_noisy)) == ([], comparison is Comparison.TOO_NOISY)


def test_samples_are_not_far_apart_if_the_machine_changed_as_much():
    slowed = pipeline_row("a", sampled(480, 500), eager=sampled(100, 101), eager_ms=500)
    assert generation_vs_eager(slowed) is Comparison.TOO_NOISY


def test_eagers_step_shows_the_drift_between_workers():
    first = pipeline_row("a", 800)
    assert decide([first, pipeline_row("b", 840)]).lossless.ties == []
    drifted = pipeline_row("b", 840, step_ms=105, eager_ms=105)
    assert decide([first, drifted]).lossless.ties == ["b"]


def test_drift_since_eagers_generations_is_no_lead_in_the_targets():
    assert row_vs_eager(pipeline_row("a", 970, inside={"unet": 388})) is Comparison.FASTER
    assert (
        row_vs_eager(pipeline_row("a", 970, inside={"unet": 388}, eager_ms=97)) is Comparison.TIED
    )


@pytest.mark.parametrize("environment", [{}, {"own_variables": {"MY_DEBUG": "1"}}])
def test_a_slower_eager_in_its_worker_gains_a_row_nothing(environment):
    slowed = pipeline_row("b", 750, eager_ms=190)
    slowed.environment |= environment
    rows = [replace(EAGER), pipeline_row("a", 500), slowed]
    add_speedups(rows)
    assert (slowed.pipeline_speedup, slowed.speedup) == pytest.approx((4 / 3, 1))
    assert slowed.drift == (None if environment else 1.9)
    assert deployed(*rows) == ["a"]


def on_new_lengths(name, generation_ms, new_length_ms=None):
    shape = NewShape(status="ok" if new_length_ms else "refused")
    time = new_length_ms and timing(new_length_ms)
    return pipeline_row(name, generation_ms, new_length=time, other_prompt_length=shape)


def test_what_a_new_length_costs_counts_in_the_ranking_and_the_speed_up():
    times = {"eager": (1000, 1050), "graphs": (400, 700), "dynamic": (590, 600)}
    rows = [on_new_lengths(name, *each) for name, each in times.items()]
    add_speedups(rows)
    assert [row.pipeline_speedup for row in rows] == [1, 1.5, 1.75]
    assert says(decide(rows).text, "lossless", "dynamic", "0.6 s", "new lengths")


@pytest.mark.parametrize(("dynamic_ms", "winner"), [(800, "dynamic"), (1100, "static")])
def test_a_row_that_takes_one_length_wins_only_if_no_other_does(dynamic_ms, winner):
    times = {"eager": (1000, 1050), "static": (500,), "dynamic": (800, dynamic_ms)}
    rows = [on_new_lengths(name, *each) for name, each in times.items()]
    add_speedups(rows)
    assert (deployed(*rows), rows[1].pipeline_speedup) == ([winner], 2)
    assert "one length of prompt" in decide(rows).text


def test_a_row_that_takes_one_length_gains_nothing_from_its_shorter_prompt():
    times = {"eager": (1000, 1500), "static": (1200,)}
    rows = [on_new_lengths(name, *each) for name, each in times.items()]
    add_speedups(rows)
    assert (deployed(*rows), rank(rows).fastest) == ([], "eager")


def test_targets_add_up_generation_by_generation():
    total = total_time([sampled(10, 20, 30), sampled(30, 20, 10)])
    assert tuple(total.estimate) == (40, 40, 40)


def test_sweep_counts_a_noisy_case_for_nobody():
    rows = [
        pipeline_row(name, generation, case={"batch": batch})
        for batch, compiled in ((1, timing(900, half_width=0.4)), (2, 800))
        for name, generation in (("eager", 1000), ("a", compiled))
    ]
    text = "Fastest lossless, of 2 cases: a in 1; too noisy to say in 1."
    assert run_of(*rows).verdict.text == text
