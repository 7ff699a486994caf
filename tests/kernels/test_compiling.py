"""The kernels compile for each card with no GPU, fit it, and compile only once for all shapes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
"""By compute capability, the most shared memory that a program may have."""


@pytest.fixture(
    scope="module", params=["installed", pytest.param("3.6.0", marks=pytest.mark.installs)]
)
def triton_path(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    if request.param != "installed":
        install = ["install", "-q", "--no-deps", "--target", folder, f"triton=={request.param}"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return str(folder)


def compiled_by(script, *arguments, **variables):
    variables |= {name: value for name, value in os.environ.items() if name not in variables}
    variables.pop("TRITON_INTERPRET", None)
    command = [sys.executable, Path(__file__).with_name(script), *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=variables))


@pytest.mark.parametrize("capability", SHARED_KB)
def test_plain_triton_kernels_of_whole_models(triton_path, capability, tmp_path):
    variables = {"PYTHONPATH": triton_path, "TRITON_CACHE_DIR": str(tmp_path)}
    models = compiled_by("compile_triton.py", capability, **variables)
    kernels = [kernel for first, _ in models.values() for kernel in first]
    assert [each for each in kernels if each["shared"] > SHARED_KB[capability] * 1024] == []
    assert {each["name"] for each in kernels if each["widest_load"] < 16} <= {"_group_affine"}
    assert [name for name, (_, for_second_shape) in models.items() if for_second_shape] == []


def test_gluon_kernels(triton_path):
    for case, kernels in compiled_by("compile_gluon.py", PYTHONPATH=triton_path).items():
        [kernel] = [
            each for each in kernels if each["name"].endswith(("attention", "matmul", "conv"))
        ]
        assert kernel["shared"] <= SHARED_KB[90] * 1024, case
        # ptxas waits after every product if it cannot prove that they may overlap.
        assert 0 < 2 * kernel["WARPGROUP.DEPBAR"] <= kernel["GMMA"], case


def test_an_export_brings_its_kernels_to_an_empty_cache(triton_path, tmp_path):
    (export := tmp_path / "export").mkdir()
    for action, was_cached in ("save", False), ("load", True):
        variables = {"PYTHONPATH": triton_path, "TRITON_CACHE_DIR": str(tmp_path / action)}
        assert compiled_by("start_from_export.py", action, export, **variables) == [was_cached]
        shutil.rmtree(tmp_path / action)
