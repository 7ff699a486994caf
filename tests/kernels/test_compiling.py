"""The kernels compile for Hopper with no GPU, and only once for all shapes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def compiled_by(script, **variables):
    variables |= {name: value for name, value in os.environ.items() if name not in variables}
    variables.pop("TRITON_INTERPRET", None)
    command = [sys.executable, Path(__file__).with_name(script)]
    return json.loads(subprocess.check_output(command, env=variables))


def test_plain_triton_kernels_of_whole_models(tmp_path):
    models = compiled_by("compile_triton.py", TRITON_CACHE_DIR=str(tmp_path))
    assert {kernel["widest_load"] for first, _ in models.values() for kernel in first} == {16}
    assert [name for name, (_, for_second_shape) in models.items() if for_second_shape] == []


@pytest.mark.parametrize(
    "release", ["installed", pytest.param("3.6.0", marks=pytest.mark.installs)]
)
def test_gluon_kernels(release, tmp_path):
    if release != "installed":
        install = ["install", "-q", "--no-deps", "--target", tmp_path, f"triton=={release}"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    for case, kernels in compiled_by("compile_gluon.py", PYTHONPATH=str(tmp_path)).items():
        [kernel] = [each for each in kernels if each["name"].endswith(("attention", "matmul"))]
        assert kernel["shared"] <= 227 * 1024, case
        # ptxas waits after every product if it cannot prove that they may overlap.
        assert 0 < 2 * kernel["WARPGROUP.DEPBAR"] <= kernel["GMMA"], case
