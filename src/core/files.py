"""Files and folders that are either whole or absent, whenever the process is killed."""

import json
import os
import shutil
from collections.abc import Iterator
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


def remove_folder(folder: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(_partial(folder)), ignore_errors=True)


def remove_partials(folder: Path) -> None:
    """Clear away what a killed process was writing or removing there."""
    for partial in list(folder.glob(_PARTIAL.format("*"))):
        if partial.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
        else:
            partial.unlink()


def _partial(path: Path) -> Path:
    return path.with_name(_PARTIAL.format(path.name))
