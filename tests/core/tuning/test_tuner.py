"""What a tune concludes from each way in which its rows can end. The rows here are made up."""

import pytest

from bench_backends import load_results, tune
from bench_backends.core.protocol import Outcome
from bench_backends.core.results.model import Figures
from bench_backends.core.results.store import pick_row
from bench_backends.core.running.attempts import Attempt
from bench_backends.core.running.slots import LocalSlot
from bench_backends.reports.headline import headline
from support import PLANTED, timing

GIB = 2**30


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """`ending` gets a row's name and the number of its confirmation, and changes its figures."""
    monkeypatch.syspath_prepend(PLANTED)

    def search(ending, out=tmp_path, **arguments):
        def run(_, request, *__):
            number = request.job.workload.options["seed"] // 10_000
            usual = {"ms": {"eager": 100, "brisk": 70, "swift": 50}[request.backend.name]}
            end = usual | {"width": 0.001, "gib": 1, "status": "ok"}
            end |= ending(request.backend.name, number) or {}

            def figures(ms):
                time = timing(ms, end["width"])
                return Figures(step=time, pipeline=time, peak_memory_bytes=end["gib"] * GIB)

            outcome = Outcome(status=end["status"], compile_s=0)
            if end["status"] != "failed":
                outcome.baseline, outcome.measured = figures(100), figures(end["ms"])
            request.metadata.place["kind"] = slot_kind
            return [Attempt(request.metadata, outcome, request.folder, {"all": end.get("s", 1)})]

        slot_kind = LocalSlot(None).kind
        monkeypatch.setattr(LocalSlot, "run", run)
        return tune("painter", backends="brisk,swift", device="cpu", out=out, **arguments)

    return search


@pytest.mark.parametrize("fault", [{"status": "inaccurate"}, {"status": "failed"}, {"gib": 3}])
def test_the_next_best_gets_its_turn_after_a_failed_confirmation(tuned, fault):
    run = tuned(lambda name, number: name == "swift" and number and fault, max_memory=2)
    assert (run.winner.backend, run.winner.case) == ("brisk", {"seed": 10_000})
    assert pick_row(load_results(run.folder), "brisk") == run.winner


def test_a_noisy_confirmation_is_repeated(tuned):
    run = tuned(lambda _, number: number == 1 and {"width": 0.9})
    assert (run.winner.backend, run.winner.case) == ("swift", {"seed": 20_000})


@pytest.mark.parametrize(
    ("ending", "winner", "words"),
    [
        (lambda _, number: number and {"width": 0.9}, "swift", "too noisy to be sure of"),
        (lambda _, number: number and {"width": 0.9, "ms": 98 + number}, "eager", "whether swift"),
        (lambda *_: {"width": 0.9}, "eager", "too noisy to say whether swift beats it"),
    ],
)
def test_in_lasting_noise_a_stack_wins_only_if_always_ahead(tuned, ending, winner, words):
    run = tuned(ending)
    assert (run.winner.backend, run.succeeded, words in run.verdict.text) == (winner, True, True)
    assert headline(run).endswith("probably faster than eager.") == (winner == "swift")


def test_a_confirmation_is_not_repeated_without_the_time(tuned):
    run = tuned(lambda _, number: number and {"width": 0.9, "s": 60}, budget=100)
    assert (run.winner.backend, run.winner.case) == ("swift", {"seed": 10_000})
    assert len(run.by_case()) == 2


def test_a_repeat_that_is_cut_short_leaves_the_one_before(tuned):
    def ending(name, number):
        return number and {"width": 0.9, "status": "skipped" if number > 1 else "ok"}

    run = tuned(ending)
    assert (run.winner.backend, run.winner.case) == ("swift", {"seed": 10_000})


def test_a_gain_that_the_confirmation_does_not_show_leaves_eager(tuned):
    run = tuned(lambda _, number: number and {"ms": 100})
    assert (run.winner.backend, run.succeeded) == ("eager", True)


@pytest.mark.parametrize(
    ("ending", "arguments", "words"),
    [
        (lambda name, _: name != "eager" and {"status": "failed"}, {}, "that could run failed"),
        (lambda *_: {"status": "failed"}, {}, "eager itself ended failed"),
        (lambda *_: {"gib": 3}, {"max_memory": 2}, "nothing that was tried fits 2 GiB"),
        (lambda *_: {"s": 50}, {"budget": 100}, "no time to try brisk, swift"),
    ],
)
def test_a_question_that_stays_open_gives_no_recipe(tuned, tmp_path, ending, arguments, words):
    run = tuned(ending, **arguments)
    assert (run.winner, run.succeeded, (tmp_path / "recipe.toml").exists()) == (None, False, False)
    assert words in run.verdict.text


def test_the_budget_that_a_tune_advises_is_enough_to_go_on(tuned, tmp_path):
    def ending(*_):
        return {"s": 50}

    run = tuned(ending, tmp_path / "short", budget=100)
    # 50 s for a row, and 75 s each to confirm it and eager
    assert 200 < (budget := run.tuning.resume_budget_s) < 300
    assert f"--resume --budget {budget} goes on" in run.verdict.text
    assert tuned(ending, tmp_path / "advised", budget=budget).winner.backend == "swift"
