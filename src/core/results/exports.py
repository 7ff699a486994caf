"""What a run compiled, as a folder that `optimize` can start from."""

import os
import shutil
import tempfile
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..config.validation import adapter
from ..errors import BenchError, ConfigError
from ..files import file_digests, read_json, write_json
from .model import BUILT_FOR_FILE, SAVED_FOLDER, Run
from .store import as_damage_to, file_of, pick_row, read_versioned

FORMAT = 1
MANIFEST_FILE = "manifest.json"


@dataclass(frozen=True, kw_only=True)
class ExportedTarget:
    architecture: dict[str, str]
    inputs: list[list[str]]
    """The tensors of each call that it was compiled for."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    schema: int = FORMAT
    version: str
    backend: str
    options: dict[str, Any]
    workload: str
    built_with: dict[str, str]
    targets: dict[str, ExportedTarget]
    files: dict[str, str]
    """The SHA-256 of each file."""


@dataclass(frozen=True, kw_only=True)
class _BuiltFor:
    """What the worker noted as it saved."""

    built_with: dict[str, str]
    targets: dict[str, ExportedTarget]
    files: dict[str, str] | None = None


def export_row(run: Run, name: str, destination: Path) -> None:
    row = pick_row(run, name)
    if row.status != "ok":
        raise ConfigError(f"{row.label} ended {row.status}, and only an ok row can be exported")
    source = file_of(run, row.saved)
    if source is None:
        raise ConfigError(
            f"this run holds nothing that {row.label} compiled: the backend saves nothing, "
            "run.keep_compiled was off, or the folder jobs is gone"
        )
    is_there = os.path.lexists(destination)
    if is_there and (not destination.is_dir() or any(destination.iterdir())):
        raise ConfigError(f"{destination} already exists; choose another --to")
    if destination.resolve().is_relative_to(source):
        raise ConfigError(f"{destination} lies within what is to be exported; choose another --to")
    with as_damage_to(source.parent / BUILT_FOR_FILE):
        built_for = adapter(_BuiltFor).validate_python(read_json(source.parent / BUILT_FOR_FILE))
    files = file_digests(source)
    if built_for.files is None:
        warnings.warn(
            f"the run stored no digests of {source}, so damage there cannot be detected; "
            "run it again to get a checked export",
            stacklevel=3,
        )
    elif changed := sorted(name for name, _ in files.items() ^ built_for.files.items()):
        raise BenchError(
            f"{source} is damaged: {changed[0]} is missing, changed or new; run {row.label} again"
        )
    manifest = Manifest(
        version=run.version,
        backend=row.use,
        options=row.options,
        workload=row.workload,
        built_with=built_for.built_with,
        targets=built_for.targets,
        files=files,
    )
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination if is_there else destination.parent) as draft:
        whole = Path(draft, "export")
        shutil.copytree(source, whole / SAVED_FOLDER)
        write_json(whole / MANIFEST_FILE, asdict(manifest))
        if is_there:  # the user's empty folder is filled, and keeps its permissions
            for part in (SAVED_FOLDER, MANIFEST_FILE):
                (whole / part).rename(destination / part)
        else:
            whole.rename(destination)


def read_manifest(folder: Path) -> Manifest:
    manifest = read_versioned(folder / MANIFEST_FILE, Manifest, FORMAT, "an export")
    found = file_digests(folder / SAVED_FOLDER)
    for name, digest in manifest.files.items():
        if found.get(name) != digest:
            raise BenchError(f"{folder} is damaged: {name} is missing or changed; export it again")
    return manifest
