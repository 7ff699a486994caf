"""The distribution and its plugins, installed with pip outside the checkout."""

import subprocess
import sys
import zipfile

import pytest

from bench_backends import load_results
from bench_backends.toolkit.results import repeat_config
from support import (
    ROOT,
    bench,
    copy_of_sources,
    doc_commands,
    listed,
    pip_install_beside,
)

pytestmark = [pytest.mark.slow, pytest.mark.installs]

PLUGINS = ["example", "torchao", "cache-dit", "onnxruntime"]
QUICK = [
    "--workload",
    "flux-tiny",
    "--device",
    "cpu",
    "--samples",
    "2",
    "--backends",
    "dynamo:eager",
]


def assert_runs(programs, folder):
    where = [programs / "python", "-c", "import bench_backends; print(bench_backends.__file__)"]
    assert subprocess.check_output(where, cwd=folder, text=True).startswith(str(programs.parent))
    assert bench(folder, *QUICK, command=[programs / "bench-backends"]).ok("dynamo:eager")


def test_wheel_is_complete_and_runs(tmp_path):
    sources = copy_of_sources(tmp_path / "sources")
    subprocess.run([sys.executable, "-m", "build", "--wheel", sources], check=True)
    [wheel] = sources.glob("dist/*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    files = (file for file in (sources / "src").rglob("*") if file.is_file())
    assert packed == {f"bench_backends/{file.relative_to(sources / 'src')}" for file in files}
    assert_runs(pip_install_beside(tmp_path / "venv", wheel), tmp_path)


def test_git_url_runs(tmp_path):
    sources = copy_of_sources(tmp_path / "sources")
    git = ["git", "-C", sources, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in ("init -q", "add .", "commit -qm sources"):
        subprocess.run([*git, *step.split()], check=True)
    assert_runs(pip_install_beside(tmp_path / "venv", f"git+{sources.as_uri()}"), tmp_path)


@pytest.fixture(scope="module")
def with_plugins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    sources = copy_of_sources(folder / "sources")
    plugins = [sources / "plugins" / name for name in PLUGINS]
    onnx = ["flatbuffers", "ml_dtypes", "onnx", "onnx-ir", "onnxruntime", "onnxscript"]
    return pip_install_beside(folder / "venv", sources, *plugins, "torchao", "cache-dit", *onnx)


@pytest.mark.xdist_group("plugins")
class TestPlugins:
    def test_they_are_listed(self, with_plugins, monkeypatch):
        monkeypatch.setenv("COLUMNS", "250")
        listing = subprocess.check_output([with_plugins / "bench-backends", "list"], text=True)
        entries = listed(listing)
        assert entries["export"] == ("Compilers, from bench-backends-example", None)
        assert entries["blur"] == ("Workloads, from bench-backends-example", None)
        assert entries["torchao-int8"] == ("Stacks, from bench-backends-torchao", None)

    def test_the_tutorials_command_runs(self, with_plugins, tmp_path):
        _, *arguments = doc_commands("docs/plugins.md")[1].split()
        run = bench(tmp_path, *arguments, "--samples=3", command=[with_plugins / "bench-backends"])
        assert run.ok("export")["targets"]["network"]["compiled"]

    def test_a_stored_run_of_torchao_can_be_planned_again(self, with_plugins, tmp_path):
        stored = load_results(ROOT / "tests/fixtures/schema-1-gpu.json")
        run = bench(
            tmp_path,
            *("--device", "cpu", "--dry-run"),
            config=repeat_config(stored),
            command=[with_plugins / "bench-backends"],
        )
        assert "Nothing was run" in run.stdout, run.stderr
        planned = [line.split()[0] for line in run.stdout.splitlines() if " flux-dev " in line]
        assert planned == [row.backend for row in stored]

    @pytest.mark.parametrize("plugin", PLUGINS)
    def test_they_pass_their_conformance_tests(self, with_plugins, plugin):
        command = [with_plugins / "python", "-m", "pytest", "-q", ROOT / "plugins" / plugin]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-5000:]
