"""Files and folders that are either whole or absent, whenever the process is killed."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_PARTIAL = ".{}.partial"


def write_json(path: Path, data: Any) -> None:
    write_text(path, json.dumps(data, indent=1, allow_nan=False) + "\n")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="replace"))


def write_bytes(path: Path, data: bytes) -> None:
    partial = _partial(path)
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


@contextmanager
def draft_of(folder: Path) -> Iterator[Path]:
    """An empty folder beside this one, to fill and then rename. Otherwise it is removed."""
    draft = _partial(folder)
    draft.mkdir()
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def scratch_for(folder: Path) -> Iterator[Path]:
    """A place beside this folder that does not exist yet, and is removed afterwards."""
    shutil.rmtree(scratch := _partial(folder), ignore_errors=True)  # a killed process's
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(_partial(folder)), ignore_errors=True)


def remove_partials(folder: Path, is_own: Callable[[str], object]) -> None:
    """Clear away what a killed process was writing or removing there, by its final name."""
    for partial in list(folder.glob(_PARTIAL.format("*"))):
        if not is_own(partial.stem[1:]):
            continue
        if partial.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
        else:
            partial.unlink()


def file_digests(folder: Path) -> dict[str, str]:
    """The SHA-256 of each file, by its path within the folder."""
    digests = {}
    for path in filter(Path.is_file, sorted(folder.rglob("*"))):
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while piece := file.read(2**20):
                digest.update(piece)
        digests[path.relative_to(folder).as_posix()] = digest.hexdigest()
    return digests


def _partial(path: Path) -> Path:
    return path.with_name(_PARTIAL.format(path.name))
