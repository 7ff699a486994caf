import pytest

from bench_backends.core.results.figures import Quality, Score
from bench_backends.core.results.model import Ranking, Tuning
from bench_backends.core.results.peaks import peak_tflops
from bench_backends.core.results.speedups import break_even
from bench_backends.core.results.verdict import run_warnings
from support import decide, pipeline_row, row, run_of, says, timing

EAGER = row("eager", 100)


def test_fastest_correct_lossless_backend_wins():
    verdict = decide(
        [
            EAGER,
            row("good", 80),
            row("wrong", 10, status="inaccurate"),
            row("fp8", 50, lossy=True, error=0.06),
        ]
    )
    assert verdict.lossless == Ranking(fastest="good", ties=[])
    lossless = "lossless", "good", "80 ms", "step", "1.25x", "10 s"
    assert says(verdict.text, *lossless, "lossy", "fp8", "50 ms", "2.00x", "10 s", "error", "0.06")
    assert not says(verdict.text, "wrong")


def test_under_two_percent_is_a_tie_however_tight_the_intervals():
    verdict = decide([EAGER, row("a", 81), row("b", 80), row("c", 82)])
    assert verdict.lossless == Ranking(fastest="b", ties=["a"])
    assert says(verdict.text, "10 s", "b and a", "tied")


def test_repeats_can_separate_one_percent():
    assert decide([row("a", 81, repeats=5), row("b", 80, repeats=5)]).lossless.ties == []


def test_a_wide_interval_is_no_tie():
    verdict = decide([EAGER, row("a", 90, half_width=0.2), row("b", 80)])
    assert verdict.lossless == Ranking(fastest="b", ties=[], too_noisy=["a"])
    assert says(verdict.text, "too noisy", "b", "faster than a")


def test_lead_that_drift_explains_is_a_tie_and_is_warned_of():
    rows = [row("a", 84, eager_ms=108), row("b", 80)]
    assert decide(rows).lossless.ties == ["a"]
    assert "drifted by 8.0%" in run_warnings(rows)[0]


def test_lead_in_both_time_and_speed_up_survives_drift():
    assert decide([EAGER, row("a", 80, eager_ms=150)]).lossless == Ranking(fastest="a", ties=[])


def test_another_torch_is_not_drift():
    rows = [row("a", 84, eager_ms=108, environment={"torch": "2.4.0"}), row("b", 80)]
    assert (decide(rows).lossless.ties, run_warnings(rows)) == ([], [])


@pytest.mark.parametrize(
    ("variable", "values", "is_drift"),
    [
        ("DIFFUSERS_ATTN_BACKEND", ("one", "another"), False),
        ("DIFFUSERS_ATTN_BACKEND", ("one", "one"), True),
        ("MY_DEBUG", ("one", "another"), False),
        ("TORCHINDUCTOR_FREEZING", ("one", "another"), True),
    ],
)
def test_any_variable_but_a_compilers_may_explain_a_change_in_eager(variable, values, is_drift):
    first, second = ({"own_variables": {variable: value}} for value in values)
    rows = [row("a", 76, eager_ms=95, environment=first), row("b", 80, environment=second)]
    assert decide(rows).lossless == Ranking(fastest="a", ties=["b"] * is_drift)
    assert bool(run_warnings(rows)) == is_drift


def test_sweep_credits_a_tie_with_eager_to_eager():
    rows = [
        row(name, step_ms, case={"batch": batch})
        for batch, compiled_ms in ((1, 99), (2, 80))
        for name, step_ms in (("eager", 100), ("a", compiled_ms))
    ]
    assert "of 2 cases: eager in 1, a in 1 (1 of these in a tie)." in run_of(*rows).verdict.text


@pytest.mark.parametrize(
    ("first_status", "text"),
    [
        ("ok", "Fastest lossless, of 2 cases: a in 1; nothing to compare in 1."),
        ("failed", "No case has a lossless result besides eager's."),
    ],
)
def test_sweep_credits_eager_with_no_case_in_which_it_is_alone(first_status, text):
    rows = [
        each
        for batch, status in ((1, first_status), (2, "skipped"))
        for each in (
            row("eager", 100, case={"batch": batch}),
            row("a", 80, case={"batch": batch}, status=status),
        )
    ]
    assert run_of(*rows).verdict.text == text


def test_run_that_measured_nothing_blames_no_backend():
    assert "before any row" in decide([row("a", 1, status="skipped")]).text
    assert "correct result" in decide([row("a", 1, status="inaccurate")]).text


def test_tie_with_eager_is_no_win():
    text = decide([EAGER, row("a", 99)]).text
    assert says(text, "No lossless", "eager", "100 ms", "step", "a and eager", "tied")


@pytest.mark.parametrize(
    ("lossless", "outcome"),
    [([], "was measured"), ([row("a", 1, status="failed")], "passed")],
)
def test_eager_holds_off_no_lossless_rival_where_none_finished(lossless, outcome):
    text = decide([EAGER, *lossless, row("fp8", 50, lossy=True)]).text
    assert text.startswith(f"Of the lossless backends, only eager {outcome} (100 ms a step). The ")


def test_no_finisher():
    assert decide([row("a", 1, status="failed")]).lossless is None


def test_different_weights_are_warned_of():
    rows = [row(name, 80, model={"fingerprint": name}) for name in "ab"]
    assert "different weights" in run_warnings(rows)[0]


def test_break_even_counts_whole_generations():
    fast = row("a", 80, compile_s=10.0, pipeline=timing(2700))
    fast.baseline.pipeline = timing(3000)
    assert break_even(fast) == 34
    fast.pipeline = timing(2990)
    assert break_even(fast) is None


def test_peak_is_never_guessed():
    assert peak_tflops("NVIDIA H200", "bfloat16") == 989
    assert peak_tflops("NVIDIA H200 MIG 1g.18gb", "bfloat16") is None
    assert peak_tflops("NVIDIA H200 NVL", "bfloat16") == 836
    assert peak_tflops("NVIDIA H200", "float32") is None


@pytest.mark.parametrize(("eager_ms", "is_doubted"), [(190, False), (30_000, True)])
def test_verdict_from_a_disturbed_machine_says_so(eager_ms, is_doubted):
    def rows(**case):
        return [row("eager", 100, case=case), row("a", eager_ms, eager_ms=eager_ms, case=case)]

    assert ("was 300.0 times as slow in one worker" in decide(rows()).text) == is_doubted
    sweep = run_of(*rows(batch=1), row("eager", 5, eager_ms=5, case={"batch": 2}))
    assert ("Do not rely on 1 of them" in sweep.verdict.text) == is_doubted


@pytest.mark.parametrize("is_random", [False, True])
def test_a_cache_is_recommended_only_on_trained_weights(is_random):
    model = {"random_weights": is_random}
    cached = row("cache", 30, lossy=True, skipped_share=0.7, model=model)
    verdict = decide([row("eager", 100), cached, row("fp8", 60, lossy=True, model=model)])
    assert verdict.lossy.fastest == ("fp8" if is_random else "cache")
    assert ("a cache's gain mean nothing" in verdict.text) == is_random
    assert ("It skips 70% of the work." in verdict.text) != is_random


def test_a_tune_gives_the_worst_quality_of_all_its_confirmations():
    def case(psnr, **seed):
        score = Score(worst=psnr, mean=40, limit=30)
        quality = Quality(scores={"psnr": score}, samples=1, worst_seed=0)
        lossy = pipeline_row("a", 500, quality=quality, lossy=True, case=seed)
        return pipeline_row("eager", 1000, case=seed), lossy

    rows = [*case(30.5), *case(31, seed=1), *case(33, seed=2)]
    run = run_of(*rows, tuning=Tuning(winner=rows[-1].id))
    assert run.verdict.text.endswith("with a worst psnr of 31.")
