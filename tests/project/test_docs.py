"""The manual's examples work as written."""

import re
import shlex
import subprocess
import sys
import tomllib
from dataclasses import fields

import pytest

from bench_backends import Diagnosis, Row, TargetFigures
from bench_backends.backends import options as backend_options
from bench_backends.core.config.settings import RunSettings, Variant, parse_config
from bench_backends.core.planning.planner import Planner
from bench_backends.core.registry import Registry
from bench_backends.workloads import options as workload_options
from support import ROOT, command, doc_blocks, doc_commands, with_plugin

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
LIBRARY_EXAMPLES = doc_blocks("docs/library.md", "python")
# test_packaging.py runs this.
NEED_A_PLUGIN = {doc_commands("docs/plugins.md")[1]}
RUN_COMMANDS = sorted(
    {
        line
        for page in PAGES
        for line in doc_commands(page)
        if re.match("bench-backends (tune )?--", line)
    }
    - NEED_A_PLUGIN
)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(LIBRARY_EXAMPLES)))
def test_library_example_runs_as_a_script_without_a_main_guard(tmp_path, number):
    (tmp_path / "example.py").write_text(LIBRARY_EXAMPLES[number])
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-5000:]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["configuration", "backends", "stacks", "sweeps"])
def test_configuration_example_is_valid(page):
    [block] = doc_blocks(f"docs/{page}.md", "toml")
    tables = tomllib.loads(block)
    plan = Planner(parse_config(tables), Registry(), lambda _: None).plan(None)
    assert {backend.name for backend in plan.backends} == {
        "eager",
        *tables["run"]["backends"],
    }


@pytest.mark.slow
@pytest.mark.parametrize("line", RUN_COMMANDS)
def test_command_that_starts_a_run_is_valid(line, tmp_path):
    line = line.replace("--device cuda", "--device cpu").replace("prompts.txt", "LICENSE")
    line = line.replace("torchao-fp8", "torchao-int8").replace("--weights pretrained", "")
    arguments = shlex.split(line)[1:]
    # The fused backends need a GPU or that interpreter.
    variables = {"TRITON_INTERPRET": "1"} if re.search("fused|--config", line) else {}
    if "torchao" in line:
        variables["PYTHONPATH"] = str(with_plugin(tmp_path, "torchao"))
    done = command(*arguments, "--dry-run", cwd=ROOT, **variables)
    assert (done.returncode, "Nothing was run" in done.stdout) == (0, True), done.stderr


def test_tutorial_shows_the_files_that_are_tested():
    blocks = [*doc_blocks("docs/plugins.md", "python"), *doc_blocks("docs/plugins.md", "toml")]
    assert len(blocks) == 6
    for block in blocks:
        name, _, code = block.partition("\n")
        assert code in (ROOT / name.removeprefix("# ")).read_text(), name


@pytest.mark.parametrize(
    ("kind", "page"),
    [
        (RunSettings, "configuration"),
        (Variant, "configuration"),
        (backend_options.InductorOptions, "backends"),
        (backend_options.NexfortOptions, "environments"),
        (workload_options.FluxOptions, "workloads"),
        (workload_options.VideoOptions, "workloads"),
        (workload_options.HubOptions, "workloads"),
        (workload_options.CustomOptions, "workloads"),
        (workload_options.LumiereOptions, "workloads"),
        (Diagnosis, "diagnosis"),
        (Row, "results"),
        (TargetFigures, "results"),
    ],
)
def test_every_key_is_documented(kind, page):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert {f.name for f in fields(kind) if f"`{f.name}`" not in text} <= {"source", "targets"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = (file.parent.relative_to(ROOT / "src") for file in ROOT.glob("src/**/__init__.py"))
    assert set(listed) == {".".join(["bench_backends", *folder.parts]) for folder in folders}
