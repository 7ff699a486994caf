import random
from dataclasses import replace

import pytest

from bench_backends import ConfigError, Figures, TargetFigures, Timing, compare_runs
from bench_backends.core.results.combine import combine_figures
from bench_backends.core.results.stats import median_estimate, ratio_of_means
from bench_backends.core.results.store import save_run
from bench_backends.reports.changes import as_markdown
from support import command, pipeline_row, row, run_of, timing

# Standard deviations: of a call, of a worker, and of a whole run against another.
CALL_NOISE, WORKER_DRIFT, RUN_DRIFT = 0.01, 0.007, 0.0025
TRIALS = 1000


def simulated(rng, step_ms, repeats=5):
    level, workers = step_ms * rng.lognormvariate(0, RUN_DRIFT), []
    for _ in range(repeats):
        luck = level * rng.lognormvariate(0, WORKER_DRIFT)
        # One call in twenty is held up by something else.
        samples = [
            luck * rng.lognormvariate(0, CALL_NOISE) * (1.2 if rng.random() < 0.05 else 1)
            for _ in range(20)
        ]
        estimate = median_estimate(samples)
        step = Timing(
            median_ms=estimate.value, ci95_ms=estimate.interval, samples_ms=samples, timer="wall"
        )
        workers.append(Figures(step=step))
    return run_of(row("a", step_ms, step=combine_figures(workers).step, repeats=repeats))


def share_flagged(slowdown):
    rng = random.Random(0)
    pairs = ((simulated(rng, 130), simulated(rng, 130 * (1 + slowdown))) for _ in range(TRIALS))
    return sum(bool(compare_runs(*pair).regressions(1)) for pair in pairs) / TRIALS


def test_three_percent_is_caught_with_five_repeats():
    assert share_flagged(0.03) >= 0.95


def test_unchanged_code_is_rarely_blamed():
    assert share_flagged(0) <= 0.05


def test_welch_interval_against_a_worked_example():
    # Logarithms 1, 2, 3 against 0, 1, 2: a difference of 1, an error of sqrt(2/3), four degrees.
    found = ratio_of_means([2.718282, 7.389056, 20.085537], [1, 2.718282, 7.389056])
    assert tuple(found) == pytest.approx((2.71828, 2.71828 / 9.6465, 2.71828 * 9.6465), rel=1e-3)


def stored(folder, *rows):
    folder.mkdir()
    save_run(run_of(*rows), folder)
    return folder


@pytest.mark.parametrize(
    ("new", "status", "words"),
    [
        ([row("a", 103, pipeline=timing(4000))], 0, "inconclusive"),
        ([row("a", 108, pipeline=timing(4000))], 0, "slower"),
        ([row("a", 112, pipeline=timing(4000))], 1, "the step of a is 12.0% slower"),
        ([row("a", 50, pipeline=timing(4000))], 0, "faster"),
        ([row("a", 100)], 1, "the generation of a is no longer measured"),
        ([row("a", 100, pipeline=timing(5000))], 1, "the generation of a is 25.0% slower"),
        ([row("a", 50, status="inaccurate", reason="wrong")], 1, "is now inaccurate: wrong"),
        ([row("b", 100)], 1, "a vanished"),
    ],
)
def test_gate(tmp_path, new, status, words):
    folders = (
        stored(tmp_path / "old", row("a", 100, pipeline=timing(4000))),
        stored(tmp_path / "new", *new),
    )
    done = command("compare", *folders, "--fail-above", "10")
    assert (done.returncode, words in done.stdout) == (status, True), done.stdout


def test_without_a_gate_nothing_fails_and_two_rows_of_one_run_compare(tmp_path):
    folder = stored(tmp_path / "run", row("a", 100), row("b", 103, compile_s=20.0))
    done = command("compare", folder, "--rows", "a, b", "--format", "markdown")
    assert done.returncode == 0
    assert "| a to b | step ms | 100.0 | 103.0 | +3.0% ±2.0 | slower |" in done.stdout
    assert "| a to b | compile s | 10.0 | 20.0 |" in done.stdout
    for arguments in ([], ["--rows", "a"], ["--rows", "a,c"], [folder, "--fail-above", "nan"]):
        assert command("compare", folder, *arguments).returncode == 2


def test_drift_between_two_workers_of_one_run_is_no_regression():
    def change_to(**fields):
        return compare_runs(run_of(row("a", 100), row("b", 160, **fields)), rows=("a", "b"))

    drifted = change_to(eager_ms=190)
    assert drifted.regressions(5) == []
    assert "drifted by 90.0%" in drifted.warnings[0]
    slower = ["the step of a to b is 60.0% slower"]
    assert change_to(eager_ms=110).regressions(5) == slower
    # Where eager is other code or does other work, its change is the very thing being measured.
    assert change_to(eager_ms=160, environment={"torch": "2.4.0"}).regressions(5) == slower
    assert change_to(eager_ms=160, params={"dtype": "float32"}).regressions(5) == slower


@pytest.mark.parametrize("rows", [("a",), "ab", ("a", "b", "a")])
def test_rows_must_be_a_pair(rows):
    with pytest.raises(ConfigError, match="a pair of names"):
        compare_runs(run_of(row("a", 100), row("b", 90)), rows=rows)


def test_other_hardware_shapes_and_versions_are_pointed_out():
    old = row("a", 100, targets={"unet": TargetFigures(inputs={"x": "float16[1, 4]"})})
    new = replace(
        old,
        id="another",
        targets={"unet": TargetFigures(inputs={"x": "float16[2, 4]"})},
        environment={"torch": "2.12.0", "device": "another card"},
        baseline=Figures(step=timing(120)),
    )
    changes = compare_runs(run_of(old), run_of(new))
    assert [change.label for change in changes.rows] == ["a"]
    assert "torch was '2.11.0', and is now '2.12.0'" in changes.differences
    assert [warning.split()[1] for warning in changes.warnings] == ["hardware", "shapes", "step"]
    assert compare_runs(run_of(old), run_of(old)).warnings == []


def test_another_card_and_another_value_of_a_variable_are_pointed_out():
    old, new = (
        run_of(row("a", 100, environment={"gpu": n, "own_variables": {"TRITON_X": n}}))
        for n in "12"
    )
    changes = compare_runs(old, new)
    assert changes.differences == ["own_variables.TRITON_X was '1', and is now '2'"]
    assert ["two cards" in warning for warning in changes.warnings] == [True]


def test_rows_of_a_sweep_meet_their_own_case():
    old = [row("a", 10 * batch, case={"batch": batch}) for batch in (1, 2)]
    new = [replace(each, id=f"new {each.id}") for each in reversed(old)]
    assert [change.step.percent for change in compare_runs(run_of(*old), run_of(*new)).rows] == [
        0,
        0,
    ]


def test_drift_of_eagers_step_counts_against_rows_that_share_its_generations():
    old = pipeline_row("a", 800)
    for eager_ms, is_significant in ((100, True), (110, False)):
        run = run_of(old, pipeline_row("b", 860, eager_ms=eager_ms))
        [change] = compare_runs(run, rows=("a", "b")).rows
        assert change.generation.is_significant == is_significant


def test_a_lopsided_change_is_shown_as_a_range():
    rough = pipeline_row("b", replace(timing(1000), ci95_ms=(250, 4000)))
    changes = compare_runs(run_of(pipeline_row("a", 1000), rough), rows=("a", "b"))
    assert "+0.0% (-75% to +300%)" in as_markdown(changes, [])


@pytest.mark.parametrize(
    ("generation_ms", "new_length_ms", "words"),
    [
        (800, 1000, "the generation of a is 60.0% slower"),
        (500, 1500, "the generation on new lengths of a is 50.0% slower"),
        (500, None, "the generation on new lengths of a is no longer measured"),
    ],
)
def test_generations_are_gated_on_known_and_on_new_lengths(generation_ms, new_length_ms, words):
    old = pipeline_row("a", 500, new_length=timing(1000))
    new = pipeline_row("a", generation_ms, new_length=new_length_ms and timing(new_length_ms))
    assert compare_runs(run_of(old), run_of(new)).regressions(10) == [words]
