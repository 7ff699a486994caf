"""A worker's private folders and environment."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..protocol import SANDBOX_VARIABLE
from ..secrets import VALUES_VARIABLE, Secrets

_ALWAYS_LENT = ("bench_backends", "pluggy")
_LENT_FOLDER = "lent"

# Precompiled headers live under TMPDIR, and survive an empty Inductor cache.
_PRIVATE_FOLDERS = {
    "TMPDIR": "tmp",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
}
_FIXED_VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    "PYTHONSAFEPATH": "1",  # a folder called "diffusers" here must not shadow the package
    "PYTHONFAULTHANDLER": "1",
    "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0",
    "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE": "0",
}


@dataclass(frozen=True)
class Sandbox:
    folder: Path
    python: str
    env: Mapping[str, str]
    secrets: Secrets

    def lend(self, packages: Iterable[str]) -> None:
        _lend(packages, self.folder / _LENT_FOLDER)


@contextmanager
def sandbox(
    python: str | None, packages: Iterable[str], variables: Mapping[str, str], options: Any
) -> Iterator[Sandbox]:
    """Empty compiler caches, and just enough of the parent's packages to run a job.

    `options` are those that the job is given, which may hold secrets.
    """
    secrets = Secrets(variables, options=options)
    folder = Path(tempfile.mkdtemp(prefix="bench-"))
    try:
        lent = _lend({*_ALWAYS_LENT, *packages}, folder / _LENT_FOLDER)
        env = {**os.environ, **_FIXED_VARIABLES}
        if python:
            env.pop("PYTHONPATH", None)
        for variable, name in _PRIVATE_FOLDERS.items():
            (folder / name).mkdir()
            env[variable] = str(folder / name)
        env |= {**variables, SANDBOX_VARIABLE: str(folder)}
        env[VALUES_VARIABLE] = json.dumps(secrets.given)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(lent), env.get("PYTHONPATH")]))
        yield Sandbox(
            folder,
            _without_spaces(python, folder) if python else sys.executable,
            env,
            secrets,
        )
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def shares_compiler_caches(variables: Mapping[str, str]) -> bool:
    return not _PRIVATE_FOLDERS.keys().isdisjoint(variables)


def _without_spaces(python: str, folder: Path) -> str:
    """torch 2.4 splits its C++ compiler's command at spaces, also in the path of its headers."""
    environment = Path(python).parent.parent
    if " " not in python or not (environment / "pyvenv.cfg").exists():
        return python
    (folder / "venv").symlink_to(environment)
    return str(folder / "venv" / Path(python).relative_to(environment))


def _lend(packages: Iterable[str], folder: Path) -> Path:
    """Link packages one by one: all of site-packages would bring the parent's torch along."""
    folder.mkdir(exist_ok=True)
    for name in packages:
        spec = find_spec(name)
        if spec is None:
            continue  # the worker's own interpreter may have it
        if spec.submodule_search_locations:
            link, source = folder / name, Path(next(iter(spec.submodule_search_locations)))
        elif spec.has_location and spec.origin:
            link, source = folder / Path(spec.origin).name, Path(spec.origin)
        else:
            continue
        if not link.is_symlink():
            link.symlink_to(source.absolute())
    return folder
