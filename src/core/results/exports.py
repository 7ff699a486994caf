"""What a run compiled, as a folder that `optimize` can start from."""

import hashlib
import shutil
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..errors import BenchError, ConfigError
from ..files import read_json, write_json
from ..protocol import BUILT_FOR_FILE, SAVED_FOLDER
from .model import Run
from .store import file_of, pick_row, read_versioned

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
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise ConfigError(f"{destination} already exists; choose another --to")
    built_for = read_json(source.parent / BUILT_FOR_FILE)
    manifest = Manifest(
        version=run.version,
        backend=row.use,
        options=row.options,
        workload=row.workload,
        built_with=built_for["built_with"],
        targets={name: ExportedTarget(**facts) for name, facts in built_for["targets"].items()},
        files=_digests(source),
    )
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        whole = Path(scratch, "export")
        shutil.copytree(source, whole / SAVED_FOLDER)
        write_json(whole / MANIFEST_FILE, asdict(manifest))
        whole.replace(destination)


def read_manifest(folder: Path) -> Manifest:
    manifest = read_versioned(folder / MANIFEST_FILE, Manifest, FORMAT, "an export")
    found = _digests(folder / SAVED_FOLDER)
    for name, digest in manifest.files.items():
        if found.get(name) != digest:
            raise BenchError(f"{folder} is damaged: {name} is missing or changed; export it again")
    return manifest


def _digests(folder: Path) -> dict[str, str]:
    return {
        file.relative_to(folder).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in sorted(folder.rglob("*"))
        if file.is_file()
    }
