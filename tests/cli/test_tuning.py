"""`tune` with real workers, on planted stages. tests/core/tuning has the search itself."""

import subprocess
import tomllib
from types import SimpleNamespace

import pytest

from bench_backends import ConfigError, compare, load_results, optimize, tune
from bench_backends.reports import html, markdown
from support import PLANTED, WARM_COMMAND, bench, command, planted_environment, wait_until

TUNE = [*WARM_COMMAND, "tune"]
PAINTER = ["--workload", "painter", "--device", "cpu", "--set", "run.samples=5"]


@pytest.fixture(autouse=True)
def _planted(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(PLANTED)
    monkeypatch.setenv("PYTHONPATH", planted_environment()["PYTHONPATH"])
    monkeypatch.chdir(tmp_path)


def pipeline():
    from planted_bench.tuning import Brush

    brush = Brush()
    return SimpleNamespace(transformer=brush, components={"transformer": brush})


@pytest.mark.slow
def test_from_a_search_to_an_applied_recipe(tmp_path):
    stages = "swift,tardy,raises,fine,coarse,skipping"
    done = bench(tmp_path, *PAINTER, "--min-psnr", "30", "--backends", stages, command=TUNE)
    run = load_results(done.out)
    assert (done.status, run.winner.label) == (0, "fine+skipping+swift [gain=2, noise=0.02]")
    assert len(run.results) <= 4 * 3 * 8 / 3
    assert run.winner.quality.scores["psnr"].worst >= 30
    assert run.winner.quality.worst_seed >= 10_000 > run.results[1].params["seed"]
    assert all(row.status == "ok" for row in run if "swift" in row.backend)
    assert [each.stage for each in run.tuning.contributions] == ["swift", "fine", "skipping"]
    assert "What each stage of the winner contributes" in markdown.render(run)
    assert "Time against quality" in html.render(run)
    # From the heading on. A warning of drift names the case too, and warnings are not wrapped.
    prose = f"\n{done.stdout}".partition("\npainter:")[2].partition("\n# ")[0]
    assert max(map(len, prose.splitlines())) <= 80

    pipe = pipeline()
    exec(done.stdout.splitlines()[-1], {"pipe": pipe})
    assert pipe.transformer.seconds == pytest.approx(0.09 / (1.6 * 2 * 2))
    [_, again] = compare(config=done.out / "recipe.toml", dry_run=True)
    assert again.id in run.tuning.tried
    assert tomllib.loads(run.tuning.recipe)["run"]["min_psnr"] == 30


@pytest.mark.slow
def test_a_stack_that_holds_only_on_the_searchs_seeds_is_not_returned():
    run = tune("painter", backends="overfitted,tardy", min_psnr=30, device="cpu", samples=3)
    statuses = [row.status for row in run if row.backend == "overfitted"]
    assert (statuses, run.winner.backend) == (["ok", "inaccurate"], "eager")
    assert run.verdict.text.startswith("Keep eager.")
    pipe = pipeline()
    assert optimize(pipe, recipe=run.folder / "recipe.toml").transformer.seconds == 0.09


@pytest.mark.slow
def test_ctrl_c_keeps_the_rows_and_resuming_measures_none_again(tmp_path):
    arguments = [*PAINTER, "--backends", "swift,tardy"]
    search = subprocess.Popen(
        [*TUNE, "--out", "out", "--max-memory", "9", *arguments], stderr=subprocess.DEVNULL
    )
    wait_until(lambda: any(tmp_path.glob("out/jobs/03-*")))
    search.terminate()  # as Ctrl-C, which a shell's background job ignores
    assert (search.wait(), (tmp_path / "out/recipe.toml").exists()) == (130, False)
    before = load_results(tmp_path / "out")
    assert [row.status for row in before] == ["ok", "ok", "interrupted"]
    assert "it was begun by `bench-backends tune`" in bench(tmp_path, *arguments, "--resume").stderr

    run = load_results(bench(tmp_path, *arguments, "--resume", command=TUNE).out)
    assert (run.results[:2], run.winner.backend) == (before.results[:2], "swift")
    assert len(list(tmp_path.glob("out/jobs/*"))) == len(run.results)
    assert run.tuning.max_memory_gib == 9
    assert load_results(bench(tmp_path, *arguments, "--resume", command=TUNE).out) == run

    (recipe := tmp_path / "out/recipe.toml").write_text(edited := run.tuning.recipe + "# mine\n")
    refused = bench(tmp_path, *arguments, "--resume", command=TUNE)
    assert (refused.status, "would overwrite" in refused.stderr) == (2, True)
    assert recipe.read_text() == edited


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("run.dtype = 'bfloat16'", "measured in bfloat16, and transformer is not"),
        ("backends.swift.packages = ['torch==2.11.0']", "measured with torch==2.11.0, and"),
        ("backends.swift.python = '3.12'", "measured with python 3.12, and"),
    ],
)
def test_a_recipe_that_was_measured_otherwise_warns(tmp_path, setting, words):
    (tmp_path / "recipe.toml").write_text(f"run.backends = ['swift']\n{setting}")
    with pytest.warns(UserWarning, match=words) as warned:
        optimize(pipeline(), recipe="recipe.toml")
    assert warned[0].filename == __file__


@pytest.mark.parametrize("backend", ["swift", "eager"])
def test_a_recipe_with_variables_is_refused(tmp_path, backend):
    text = f"run.backends = ['{backend}']\nbackends.{backend}.env.COLOUR = 'red'"
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(ConfigError, match="sets COLOUR, which optimize cannot do in time"):
        optimize(pipeline(), recipe="recipe.toml")


def test_a_budget_that_ends_first_leaves_no_recipe(tmp_path):
    done = bench(tmp_path, *PAINTER, "--backends", "swift", "--budget", "1", command=TUNE)
    assert (done.status, (done.out / "recipe.toml").exists()) == (1, False)
    assert "There is no recipe: the search ended" in done.stdout


def test_every_installed_stage_is_searched_and_a_lossy_one_only_under_a_limit(monkeypatch):
    monkeypatch.setattr(
        "bench_backends.core.planning.planner.check_in_this_environment", lambda *_: None
    )

    def searched(**limits):
        return {row.backend for row in tune("painter", device="cpu", dry_run=True, **limits)}

    lossless, lossy = {"swift", "inductor-regional"}, {"fine", "skipping", "cache:first-block"}
    assert searched() & (lossless | lossy | {"nexfort", "needy"}) == lossless
    assert searched(min_ssim=0.9) >= lossless | lossy


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--backends", "fine"], "fine is lossy, so it needs a limit such as --min-psnr"),
        (["--set", "sweep.seed=[1,2]"], "tune takes one workload at one size"),
        (["--max-memory", "0"], "max_memory must be"),
    ],
)
def test_bad_usage(arguments, words):
    done = command("tune", *PAINTER, *arguments)
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "cannot read"),
        ("", "it has 0 backends"),
        ("run.backends = ['swift', 'tardy']", "it has 2 backends"),
        ("run.backends = ['swift']\nbackends.swift.options.gian = 3", "line 2: .*gain"),
        ("run.backends = ['swift']\nbackends.swift.env.A = 'b'", "sets A"),
    ],
)
def test_a_file_that_is_no_recipe(tmp_path, text, words):
    if text is not None:
        (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(ConfigError, match=words):
        optimize(pipeline(), recipe="recipe.toml")
    with pytest.raises(ConfigError, match="brings its own backend"):
        optimize(pipeline(), "swift", recipe="recipe.toml")
