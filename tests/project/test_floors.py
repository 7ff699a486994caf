"""The command, with the lowest version of each dependency that pyproject.toml admits."""

import os
import subprocess
import sys

import pytest
from uv import find_uv_bin

from support import bench, copy_of_sources

pytestmark = [pytest.mark.slow, pytest.mark.installs]

LOSSY = "cache:pyramid-attention"


def test_the_lowest_versions_run_and_draw_their_page(tmp_path, monkeypatch):
    """Its torch is nexfort's, so the two environments share one download in uv's cache."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    sources, programs = copy_of_sources(tmp_path / "sources"), tmp_path / "venv/bin"
    uv, python = [find_uv_bin(), "--quiet"], programs / "python"
    subprocess.run([*uv, "venv", "--python", sys.executable, programs.parent], check=True)
    # With -r, uv takes the project's dependencies for direct ones.
    lowest = ["--resolution", "lowest-direct", "-r", sources / "pyproject.toml", sources]
    subprocess.run([*uv, "pip", "install", "--python", python, *lowest], check=True)
    # Otherwise each process would compile torch's source again.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    program = programs / "bench-backends"

    def output(*arguments, status=0):
        variables = os.environ | {"COLUMNS": "250"}
        done = subprocess.run(
            [program, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
        return done.stdout + done.stderr

    assert "--backends" in output("--help")
    assert "--fail-above" in output("compare", "--help")
    assert "Missing argument" in output("compare", status=2)
    assert "needs diffusers>=0.41 (0.34.0 is installed)" in output("list")

    small = "--workload flux-tiny --device cpu --steps 2 --height 32 --width 32 --samples 2"
    arguments = [*small.split(), "--set", "workload.depth=1", "--backends", f"{LOSSY},inductor"]
    run = bench(tmp_path, *arguments, "--metrics", "ssim", command=[program])
    assert run.ok("eager")["environment"]["torch"].startswith("2.4.0")
    assert run.ok(LOSSY)["quality"]["scores"]["psnr"]["worst"] > 20
    assert run.rows["inductor"]["reason"] == "needs torch>=2.6 (2.4.0 is installed)"
    assert "data:image/" in (run.out / "report.html").read_text()
    assert "worst psnr" in output("compare", "out", "out", "--fail-above", "1")
