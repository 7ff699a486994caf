"""What a tune concludes from each way in which its rows can end. The rows here are made up."""

import ast
import re
import tomllib
from dataclasses import asdict

import pytest
import typer

from bench_backends import Interrupted, load_results, tune
from bench_backends.cli.app import app
from bench_backends.core.files import write_json
from bench_backends.core.planning import planner
from bench_backends.core.protocol import IMAGE_FILE, METADATA_FILE, OUTCOME_FILE, Outcome
from bench_backends.core.results.figures import Figures
from bench_backends.core.results.store import pick_row
from bench_backends.core.running.attempts import Attempt
from bench_backends.core.running.slots import LocalSlot
from bench_backends.core.tuning import recipe
from bench_backends.reports.headline import headline
from support import PLANTED, ROOT, says, timing

GIB = 2**30
NOISY = {"width": 0.9}


@pytest.fixture
def jobs():
    return []


@pytest.fixture
def tuned(tmp_path, monkeypatch, jobs):
    """`ending` gets a row's name and the number of its confirmation, and changes its figures."""
    monkeypatch.syspath_prepend(PLANTED)
    monkeypatch.setattr(planner, "check_in_this_environment", lambda *_: None)

    def search(ending, out=tmp_path, backends="brisk,swift", **arguments):
        def run(_, request, *__):
            jobs.append(request.job)
            name, number = request.backend.name, request.job.workload.options["seed"] // 10_000
            usual = {"ms": {"brisk": 70, "swift": 50}.get(name, 100), "scale": 1}
            end = usual | {"width": 0.001, "gib": 1, "status": "ok", "reason": None}
            end |= ending(name, number) or {}

            def figures(ms):
                time = timing(ms * end["scale"], end["width"])
                return Figures(step=time, pipeline=time, peak_memory_bytes=end["gib"] * GIB)

            outcome = Outcome(status=end["status"], reason=end["reason"], compile_s=0)
            if end["status"] in ("ok", "inaccurate"):
                outcome.measured = figures(end["ms"])
            request.metadata.place["kind"] = slot_kind
            request.folder.mkdir()
            write_json(request.folder / METADATA_FILE, asdict(request.metadata))
            (request.folder / IMAGE_FILE).touch()
            if end["status"] != "skipped":
                write_json(request.folder / OUTCOME_FILE, asdict(outcome))
            return [Attempt(request.metadata, outcome, request.folder, {"all": end.get("s", 1)})]

        slot_kind = LocalSlot(None).kind
        monkeypatch.setattr(LocalSlot, "run", run)
        return tune("painter", backends=backends, device="cpu", out=out, **arguments)

    return search


def in_recipe(folder):
    [name] = tomllib.loads((folder / "recipe.toml").read_text())["run"]["backends"]
    return name


@pytest.mark.parametrize("fault", [{"status": "inaccurate"}, {"status": "failed"}, {"gib": 3}])
def test_the_next_best_gets_its_turn_after_a_failed_confirmation(tuned, fault):
    run = tuned(lambda name, number: name == "swift" and number and fault, max_memory=2)
    assert (run.winner.backend, run.winner.case) == ("brisk", {"seed": 10_000})
    assert pick_row(load_results(run.folder), "brisk") == run.winner


def test_a_noisy_confirmation_is_repeated(tuned):
    run = tuned(lambda _, number: number == 1 and {"width": 0.9})
    assert (run.winner.backend, run.winner.case) == ("swift", {"seed": 20_000})


def test_in_lasting_noise_a_stack_wins_if_always_ahead_and_every_confirmation_is_quoted(tuned):
    run = tuned(lambda name, n: n and NOISY | ({"ms": 100 / (1 + n)} if name == "swift" else {}))
    confirmed = "2.00x", "3.00x", "4.00x", "3 confirmations", "too noisy"
    assert says(run.verdict.text, "Use swift", *confirmed, "search", "clearly faster")
    assert headline(run).endswith("probably faster than eager.")


@pytest.mark.parametrize(
    "ending",
    [
        lambda _, number: number and NOISY | {"ms": 98 + number},
        lambda *_: NOISY,
        lambda name, _: NOISY | {"ms": {"eager": 100, "swift": 99, "brisk": 120}[name]},
        lambda name, _: NOISY | {"ms": {"eager": 100, "swift": 110, "brisk": 120}[name]},
    ],
    ids=["confirmations", "all", "within the margin", "behind"],
)
def test_lasting_noise_leaves_the_question_open(tuned, tmp_path, ending):
    run = tuned(ending)
    assert (run.winner, run.succeeded, (tmp_path / "recipe.toml").exists()) == (None, False, False)
    assert says(run.verdict.text, "no recipe", "open", "too noisy", "swift")


def test_a_stack_that_noise_put_behind_eager_is_confirmed(tuned):
    run = tuned(lambda name, n: not n and name != "eager" and NOISY | {"ms": 110}, backends="swift")
    assert (run.winner.backend, run.winner.case) == ("swift", {"seed": 10_000})


def test_the_confirmations_of_stacks_that_lost_are_reported(tuned):
    fault = {"status": "inaccurate", "reason": "its worst psnr is 20, and the limit 30"}
    run = tuned(lambda name, number: number and (fault if name == "swift" else {"ms": 100}))
    assert run.verdict.text.startswith("Keep eager.")
    assert f"confirmation of swift, it ended inaccurate ({fault['reason']})." in run.verdict.text
    assert "did not use, brisk is 1.00x as fast as eager." in run.verdict.text


def test_the_stages_that_were_unavailable_are_named(tuned):
    refusal = {"status": "unavailable", "reason": "it knows no Brush; try another model"}
    text = tuned(lambda name, _: name == "brisk" and refusal, backends=None).verdict.text
    causes = text.partition("These stages were unavailable: ")[2]
    assert "brisk (it knows no Brush)" in causes
    assert "needy (needs no_such_module, which is not installed)" in causes
    assert "nexfort (needs an environment of its own" in causes
    assert "fast-attention (runs only on cuda, not on cpu)" in causes
    assert "swift" not in causes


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


def test_every_flag_that_a_tune_can_advise_is_one_of_its_own():
    of_other_commands = ("cli", "api/stored", "reports/changes", "core/results/exports")
    advised = set()
    for file in (ROOT / "src").rglob("*.py"):
        name = file.relative_to(ROOT / "src").as_posix()
        if name.startswith((*of_other_commands, "core/environments/installer")):  # that calls uv
            continue
        nodes = list(ast.walk(ast.parse(file.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                text = re.sub(r"`bench-backends (?!tune)\w[^`]*`", "", str(node.value))
                advised.update(re.findall(r"(?<![\w(-])--[a-z][a-z-]+", text))
    flags = {o for p in typer.main.get_command(app).commands["tune"].params for o in p.opts}
    assert {"--samples", "--repeats"} <= advised
    assert advised - flags == set()


def test_search_rows_try_another_prompt_length(tuned, jobs):
    tuned(lambda *_: None)
    assert [job.other_prompt_length for job in jobs if not job.is_baseline] == [True] * 3


@pytest.mark.parametrize(("budget", "used"), [(1000, range(45, 60)), (20_000, [492])])
def test_the_confirmation_takes_as_many_prompts_as_fit(tuned, tmp_path, jobs, budget, used):
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(map(str, range(500))))
    limits = {"prompts": str(prompts), "min_psnr": 30, "budget": budget, "timeout": budget}
    run = tuned(lambda *_: {"scale": 100, "s": 30}, **limits)  # a prompt takes 10 s and 5 s
    count = len(jobs[-1].quality.prompts)
    assert (run.winner.backend, count in used) == ("swift", True)
    is_said = f"There was time for {count} of the 492 prompts" in run.verdict.text
    assert is_said == (count < 492)


@pytest.fixture
def resumable(tuned, tmp_path):
    """A tune whose recipe is brisk, too noisy to be sure of, and that had no time for swift."""

    def ending(name, number):
        if name == "swift" or number > 1:
            return {"status": "skipped"}
        return number and NOISY

    assert tuned(ending).winner.backend == in_recipe(tmp_path) == "brisk"


def press_ctrl_c(progress):
    if progress.status:
        raise KeyboardInterrupt


@pytest.mark.parametrize("how", ["Ctrl-C", "budget", "failure", "noise"])
def test_a_recipe_outlasts_a_resume_that_finds_no_better(tuned, tmp_path, resumable, how):
    def ending(name, number):
        if how == "failure":
            return name != "eager" and {"status": "failed"}
        if how == "budget" and number:
            return {"status": "skipped"}
        return NOISY | ({"ms": 60} if name == "swift" else {})

    try:
        run = tuned(ending, resume=True, on_progress=press_ctrl_c if how == "Ctrl-C" else None)
    except Interrupted as stop:
        run = stop.run
    assert run.winner.backend == in_recipe(tmp_path) == "brisk"


def test_a_recipe_that_misses_a_limit_on_resuming_is_withdrawn(tuned, tmp_path, resumable):
    endings = {"brisk": {"status": "inaccurate"}, "swift": {"status": "skipped"}}
    tuned(lambda name, _: endings.get(name), resume=True)
    assert in_recipe(tmp_path) == "eager"


@pytest.mark.parametrize("is_written", [False, True])
def test_a_kill_as_the_recipe_is_replaced_loses_nothing(
    tuned, tmp_path, resumable, monkeypatch, is_written
):
    write = recipe.write_recipe

    def killed(*arguments):
        if is_written:
            write(*arguments)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        patch.setattr(recipe, "write_recipe", killed)
        tuned(lambda *_: None, resume=True)
    assert in_recipe(tmp_path) == ("swift" if is_written else "brisk")
    assert tuned(lambda *_: None, resume=True).winner.backend == in_recipe(tmp_path) == "swift"
