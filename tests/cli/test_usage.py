"""Mistakes exit 2 before anything starts, naming the key and the nearest valid choice."""

import re
import subprocess
import sys
import tomllib

import pytest
import torch

from bench_backends.core.registry import Registry
from support import COMMAND, ROOT, bench, command, listed, planted_environment

TINY = ["--workload", "flux-tiny", "--device", "cpu"]


def option(assignment):
    return [*TINY, "--backends", "inductor", "--set", f"backends.inductor.options.{assignment}"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--backends", "inducter"], ["run.backends", "Did you mean 'inductor'"]),
        (["--backends", "aoti,aoti"], ["listed twice"]),
        (["--backends", ""], ["backends is empty"]),
        (["--workload", "flux-dve"], ["Did you mean 'flux-dev'"]),
        (["--workload", "./nowhere", "--device", "cpu"], ["no folder ./nowhere"]),
        (["--dtype", "bfloat"], ["dtype", "Did you mean 'bfloat16'"]),
        (["--device", "gpu"], ["device", "cuda"]),
        (["--samples", "1"], ["samples must be at least 2"]),
        (["--timeout", "-1"], ["timeout must be above 0"]),
        (["--config", "absent.toml"], ["cannot read absent.toml"]),
        (["--set", "height"], ["KEY=VALUE"]),
        (["--set", "run.repeat=2"], ["Did you mean 'repeats'"]),
        (["--set", "backends.x.use=inductr"], ["backends.x.use", "Did you mean 'inductor'"]),
        (["--set", "backends.aoti.use=eager"], ["under the name of aoti"]),
        (["--set", "backends.aoti.python=/no/python"], ["no interpreter"]),
        ([*TINY, "--height", "100"], ["height must be a multiple of 16, such as 96"]),
        ([*TINY, "--set", "workload.hieght=64"], ["Did you mean 'height'"]),
        ([*TINY, "--weights", "pretrianed"], ["Did you mean 'pretrained'"]),
        (option("fullgrpah=true"), ["Did you mean 'fullgraph'"]),
        (option("fullgraph=no"), ["options.fullgraph", "boolean"]),
        (option("config.max_autotun=true"), ["backends.inductor.options", "'max_autotune'"]),
        (option('targets=["vae"]'), ["unknown target 'vae'", "vae.decode"]),
        (option("targets=[]"), ["nothing would be compiled"]),
        (["--set", "run=3", "--samples", "3"], ["run: expected a table"]),
        ([*TINY, "--set", "workload.guidance=nan"], ["guidance: expected a finite number"]),
        ([*TINY, "--backends", "dynamo:aot_eagre"], ["Did you mean 'aot_eager'"]),
        (["--set", 'backends."dynamo:eager".options.name=inductor'], ["stands for 'eager'"]),
        (["--set", "backends.nexfort.options.mode=jit:freezng"], ["Did you mean 'freezing'"]),
        (["--set", 'backends.aoti.packages=["./absent"]'], ["nothing at ./absent"]),
        (["--hieght", "64"], ["--height"]),
    ],
    ids=lambda value: value[-1],
)
@pytest.mark.slow
def test_mistake_is_named(tmp_path, arguments, words):
    run = bench(tmp_path, *arguments)
    assert run.status == 2
    assert [word for word in words if word not in run.stderr] == [], run.stderr
    assert not run.out.exists()


@pytest.mark.parametrize("line", ["--config my.toml env create eager", "--strict list"])
def test_flag_before_a_command_is_not_ignored(line):
    done = command(*line.split())
    assert (done.returncode, f"{line.split()[0]} has no effect before" in done.stderr) == (2, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.slow
def test_missing_gpu_is_not_replaced_by_the_cpu(tmp_path):
    run = bench(tmp_path, "--device", "cuda")
    assert (run.status, "finds no GPU" in run.stderr) == (2, True)


@pytest.mark.slow
def test_missing_cpp_compiler_is_found_before_anything_is_measured(tmp_path):
    arguments = ["--workload", "toy", "--device", "cpu", "--samples", "2", "--backends", "aoti"]
    row = bench(tmp_path, *arguments, CXX="/nonexistent").rows["aoti"]
    assert (row["status"], row["log"]) == ("unavailable", None)
    assert "C++ compiler" in row["reason"]


def test_folder_with_a_run_is_refused_and_left_alone(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/results.json").write_text("precious")
    run = bench(tmp_path, *TINY)
    assert (run.status, "already holds a run" in run.stderr) == (2, True)
    assert (tmp_path / "out/results.json").read_text() == "precious"


class TestList:
    @pytest.fixture(scope="class")
    def listing(self):
        environment = planted_environment(COLUMNS="80")
        return subprocess.check_output([*COMMAND, "list"], env=environment, text=True)

    def test_it_gives_origin_and_availability(self, listing):
        entries = listed(listing)
        assert entries["aoti-regional"] == ("Compilers", None)
        assert entries["int8-linear"] == ("Stages of the kind weights", None)
        assert entries["hunyuan-dit"] == ("Workloads", None)
        heading, note = entries["needy"]
        assert heading == "Compilers, from planted-bench"
        assert note.startswith("unavailable: needs no_such_module")

    def test_each_built_in_entry_is_whole_on_one_line_of_80_columns(self, listing):
        registry = Registry()
        for spec in (*registry.backends.values(), *registry.workloads.values()):
            description = "" if spec.name.endswith("-tiny") else re.escape(spec.description)
            assert re.search(rf" {re.escape(spec.name)}[ ,].*{description}", listing), spec.name

    def test_a_miniature_stands_beside_its_models(self, listing):
        assert re.findall(r"(\S+), flux-tiny ", listing) == ["flux-dev", "flux-schnell"]
        assert re.findall(r"(\S+), flux2-klein-tiny ", listing) == ["flux2-klein"]
        assert not re.search(r"^ +flux-tiny", listing, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", ["--help", "list", "--workload toy --device cpu --backends eager --samples 2"]
)
def test_the_parent_never_imports_torch(tmp_path, arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments.split()],
        cwd=tmp_path,
        env=planted_environment(),
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "diffusers", "numpy"}


def test_version_is_the_projects():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert command("--version").stdout == f"bench-backends {project['version']}\n"
