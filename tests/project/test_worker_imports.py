"""A worker under another interpreter has none of the packages that only the parent needs."""

import subprocess
import sys

import pytest

from support import ROOT

pytestmark = pytest.mark.slow

WORKER_FOLDERS = ("core/worker", "backends", "workloads")
LENT = {"bench_backends", "pluggy"}
MODEL_LIBRARIES = {"accelerate", "diffusers", "torch", "transformers"}
THEIR_DEPENDENCIES = {"PIL", "numpy", "safetensors", "tokenizers", "triton"}

PRINT_OUR_IMPORTS = """
import builtins, importlib, sys

def recording(name, globals=None, locals=None, fromlist=(), level=0, *, real=builtins.__import__):
    importer = (globals or {}).get("__name__", "")
    if level == 0 and importer.startswith("bench_backends"):
        print(importer, name.partition(".")[0])
    return real(name, globals, locals, fromlist, level)

builtins.__import__ = recording
for module in sys.argv[1:]:
    importlib.import_module(module)
"""


def test_worker_code_imports_only_what_another_environment_has():
    sources = ROOT / "src"
    modules = [
        ".".join(("bench_backends", *file.relative_to(sources).with_suffix("").parts))
        for folder in WORKER_FOLDERS
        for file in (sources / folder).rglob("*.py")
        if file.stem != "__init__"
    ]
    printed = subprocess.check_output(
        [sys.executable, "-c", PRINT_OUR_IMPORTS, *modules], text=True
    )
    imports = {tuple(line.split()) for line in printed.splitlines()}
    assert ("bench_backends.workloads.from_config", "diffusers") in imports
    present = sys.stdlib_module_names | LENT | MODEL_LIBRARIES | THEIR_DEPENDENCIES
    assert [(importer, package) for importer, package in imports if package not in present] == []
