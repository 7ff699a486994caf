"""The file and the command that repeat a run."""

import json
import subprocess
import sys
import tomllib
from html import unescape
from pathlib import Path

import pytest

from bench_backends import ConfigError, Run, compare, load_results
from bench_backends.core.planning import checking
from bench_backends.core.protocol import ProbeReport
from bench_backends.reports import html
from bench_backends.toolkit.results import repeat_command, repeat_config
from bench_backends.workloads.custom import _function_at
from support import ROOT, planted_environment

RUN = {"workload": "flux-tiny", "device": "cpu"}
FILE = Path("out/repeat.toml")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "probe", lambda *_, **__: ProbeReport())
    monkeypatch.chdir(tmp_path)


def stored(backends="eager", **settings):
    """A run whose budget is too short to start a worker."""
    return compare(backends, **RUN | {"out": "out", "budget": 1e-9} | settings)


def rows_of(run):
    return [(row.id, row.label, row.case, row.options, row.params) for row in run]


@pytest.mark.parametrize(
    ("backends", "tables"),
    [
        ("Inductor-Max-Autotune,dynamo:eager", {"run": {"targets": "all"}}),
        ("eager", {"sweep": {"workload": ["flux-tiny", "sdxl-tiny"], "dtype": ["bf16", "fp32"]}}),
        ("eager", {"workload": {"call": {"c": 1}}, "sweep": {"call": [{"a": 1}, {"b": 2}]}}),
        (
            "inductor,tuned+int8-linear,mine",
            {
                "backends": {
                    "inductor": {"options": {"dynamic": True, "config": {"a": 1}}},
                    "int8-linear": {"sweep": {"skip": [[], ["to_q"]]}},
                    "tuned": {"use": "inductor", "sweep": {"config": [{"b": 1}, {"c": 2}]}},
                    "mine": {"use": "int8-linear+tuned", "options": {"skip": ["ff"]}},
                }
            },
        ),
    ],
    ids=["presets", "workloads", "swept-tables", "stacks"],
)
def test_file_in_the_runs_folder_plans_the_same_rows(backends, tables):
    run, said = stored(backends, config=tables), []
    again = compare(config=FILE, dry_run=True, on_progress=said.append)
    assert (rows_of(again), again.config, said) == (rows_of(run), run.config, [])


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The starting folder, with a file for each kind of path."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    for name in ("model.py", "nets/own.py", "saved/w", "style", "in/a.png", "e.pt", "prompts"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("def build(): return __file__")
    Path("venv").mkdir()
    Path("venv/python").symlink_to(sys.executable)
    return folder


@pytest.mark.parametrize("workload", ["model.py:build", "nets.own:build", "saved", "./saved"])
def test_file_finds_the_paths_from_flags_from_any_folder(project, monkeypatch, workload):
    options = {"lora": "style", "embeddings": "e.pt", "call": {"image": ["in/a.png"]}}
    variants = {"own": {"use": "eager", "python": "venv/python"}}
    given = {"workload": workload, "prompts": "prompts", "workload_options": options}
    run = stored("own", config={"backends": variants}, **given)
    assert rows_of(compare(config=FILE, out="out", resume=True, budget=1e-9)) == rows_of(run)

    monkeypatch.chdir(project.parent)
    again = compare(config=project / FILE, dry_run=True)
    assert ([row.id for row in again], again.config) == ([row.id for row in run], run.config)
    params = again["own"].params
    paths = [params["lora"], params["embeddings"], *params["call"]["image"]]
    paths += [again.config["run"]["prompts"], again.config["backends"]["own"]["python"]]
    names = ("style", "e.pt", "in/a.png", "prompts", "venv/python")
    assert list(map(Path, paths)) == [project / name for name in names]
    if ":" in workload:
        monkeypatch.setattr(sys, "path", sys.path[:])
        assert Path(_function_at(params["source"])()).is_relative_to(project)
        for module in ("model", "nets", "nets.own"):
            sys.modules.pop(module, None)
    else:
        assert Path(params["source"]) == project / "saved"


def test_a_name_is_not_taken_for_the_folder_that_is_called_the_same(project):
    for name in ("flux-tiny", "random", "latent"):
        Path(name).mkdir()
    stored(workload_options={"prompt": "model.py", "call": {"output_type": "latent"}})
    assert str(project) not in FILE.read_text()


def test_a_moved_project_repeats_and_resumes(project, monkeypatch):
    run, said = stored(workload="model.py:build"), []
    monkeypatch.chdir(project.rename(project.with_name("moved")))
    assert rows_of(compare(config=FILE, dry_run=True, on_progress=said.append)) == rows_of(run)
    assert said[0].message.startswith(f"model.py:build is not in {project}, so it is taken from")
    assert rows_of(stored(workload="model.py:build", resume=True)) == rows_of(run)


def test_command_takes_env_from_the_shell(tmp_path):
    config = {
        "run": RUN | {"backends": ["it's mine"], "repeats": 2},
        "workload": {"prompt": "灯塔 $(exit) `x`\n\"'"},
        "sweep": {"batch": [2, 3], "resolution": ["32x48", "96x96"]},
        "backends": {"it's mine": {"use": "eager", "repeats": 1, "env": {"FLAG": "f0r-your-eyes"}}},
    }
    planned = compare(config=config, dry_run=True)
    Path("repeat.toml").write_text(repeat_config(planned))
    assert "f0r-your" not in repeat_config(planned) + repeat_command(planned)
    Path("bench.toml").write_text("workload.steps = 1")
    Path("echo.py").write_text(
        "import json, bench_backends.reports.terminal as cli, bench_backends.cli\n"
        "cli.render_plan = lambda run, _: json.dumps([run.config, [row.id for row in run]])\n"
        "bench_backends.cli.main()"
    )
    line = repeat_command(planned).replace("bench-backends", f"{sys.executable} echo.py --dry-run")
    shown = subprocess.check_output(["sh", "-c", line], env=planted_environment(FLAG="1"))
    assert json.loads(shown) == [planned.config, [row.id for row in planned]]
    unset = subprocess.run(["sh", "-c", line], capture_output=True, text=True)
    assert (unset.returncode > 0, unset.stdout, "FLAG" in unset.stderr) == (True, "", True)
    with pytest.raises(ConfigError, match=r"repeat.toml, line \d+: .*FLAG: a run stores no value"):
        compare(config="repeat.toml", dry_run=True)


def test_file_says_which_values_it_lacks():
    stored(workload_options={"prompt": "https://h/a?token=opensesame"})
    assert "opensesame" not in FILE.read_text()
    assert FILE.read_text().startswith("# Not stored in full, so give it again: workload.prompt\n")
    text = repeat_config(Run(results=[], config={"sweep": {"depth": [None, 2]}}))
    assert text.startswith("# Not stored in full, so give it again: sweep.depth\n")


def test_users_file_of_that_name_is_left_alone():
    FILE.parent.mkdir()
    FILE.write_text("mine")
    said = []
    stored(on_progress=said.append)
    assert FILE.read_text() == "mine"
    assert said[0].message.startswith(f"{FILE} is left alone")


def test_resuming_replaces_its_own_file_until_the_user_edits_it():
    stored()
    stored(resume=True, timeout=7)
    assert tomllib.loads(FILE.read_text())["run"]["timeout"] == 7
    FILE.write_text(edited := FILE.read_text() + "# mine\n")
    stored(resume=True, timeout=8)
    assert FILE.read_text() == edited


def test_page_of_an_old_result_shows_a_file_that_repeats_it():
    old = load_results(ROOT / "tests/fixtures/schema-1.json")
    assert repeat_config(old) in unescape(html.render(old))
    Path("old.toml").write_text(repeat_config(old))
    again = compare(config="old.toml", device="cpu", dry_run=True)
    assert [row.backend for row in again] == [row.backend for row in old]
    for row in old:
        assert row.options.items() <= again[row.backend].options.items()
        assert (row.params | {"device": "cpu"}).items() <= again[row.backend].params.items()


def test_a_moved_model_can_be_named_again():
    for name in ("model.py", "moved.py"):
        Path(name).touch()
    stored(workload="./model.py:build")
    [row] = compare(config=FILE, workload="./moved.py:build", dry_run=True)
    assert row.params["source"] == "./moved.py:build"
