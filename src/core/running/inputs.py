"""Digests of the user's files that a workload is made from, to tell whether one has changed."""

import ast
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..config.paths import split_start
from ..results.store import RESULTS_FILE
from ..secrets import digest

INPUT_KEYS = _FILE, _MODEL = ("the file ", "the model in ")

_MODEL_MARKS = ("model_index.json", "config.json", "adapter_config.json")
_PIECES = 64
_PIECE_BYTES = 2**16


def entry_files(workloads: Iterable[str]) -> dict[Path, Path]:
    """The file of each `file.py:function` or `module:function`, and where its imports start."""
    found: dict[Path, Path] = {}
    for place in dict.fromkeys(name.rpartition(":")[0] for name in workloads):
        start, name = split_start(place)
        module = Path(start, f"{name.replace('.', '/')}.py")
        candidates = {Path(place): Path(place).parent, module: Path(start)}
        found |= {file: root for file, root in candidates.items() if file.is_file()}
    return found


def code_digests(files: Iterable[Path]) -> dict[str, str]:
    """Files that share a name, as in `v1/model.py` and `v2/model.py`, share a digest."""
    code: dict[str, bytes] = defaultdict(bytes)
    for file in files:
        code[file.name] += file.read_bytes()
    return {f"the code in {name}": digest(content) for name, content in code.items()}


def input_digests(entries: Mapping[Path, Path], options: Iterable[Any]) -> dict[str, str]:
    """Of the neighbours that entry files import, and the files and models that options name."""
    paths = {file for entry, root in entries.items() for file in _imported_by(entry, root)}
    paths |= {Path(text) for text in set(_texts(list(options))) if os.path.exists(text)}  # noqa: PTH110
    digests = {}
    for path in sorted(paths - entries.keys()):
        with suppress(OSError):  # the worker says what it cannot read
            if path.is_file():
                digests[f"{_FILE}{path}"] = digest(_sample(path))
            # Any other folder may be one that the workload writes to.
            elif any((path / mark).is_file() for mark in _MODEL_MARKS):
                files = _visible_files(path)
                digests[f"{_MODEL}{path}"] = digest(b"".join(map(_sample, files)))
    return digests


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _visible_files(folder: Path) -> list[Path]:
    """Those of the model and of its components, and none of a run that is stored there."""
    files = (*folder.glob("[!.]*"), *folder.glob("[!._]*/[!.]*"))
    return sorted(f for f in files if f.is_file() and not (f.parent / RESULTS_FILE).exists())


def _sample(file: Path) -> bytes:
    """All of a small file. Weights run to tens of GB, so of a large one evenly spaced pieces."""
    size, pieces = file.stat().st_size, []
    with file.open("rb") as stream:
        for start in range(0, size, max(_PIECE_BYTES, size // _PIECES)):
            stream.seek(start)
            pieces.append(stream.read(_PIECE_BYTES))
    return f"{size} {digest(b''.join(pieces))}".encode()


def _imported_by(entry: Path, root: Path) -> set[Path]:
    """Found without running it, so an import within a function counts too."""
    found, waiting = {entry}, [entry]
    while waiting:
        new = set(filter(Path.is_file, _import_candidates(waiting.pop(), root))) - found
        found |= new
        waiting += new
    return found


def _import_candidates(file: Path, root: Path) -> Iterator[Path]:
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (OSError, SyntaxError, ValueError):
        return
    for node in (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)):
        start, module = root, ""
        if isinstance(node, ast.ImportFrom):
            module = node.module or ""
            start = Path(os.path.normpath(file / ("../" * node.level))) if node.level else root
        for alias in node.names:
            path = start
            for part in filter(None, f"{module}.{alias.name}".split(".")):
                path /= part
                yield from (path.with_suffix(".py"), path / "__init__.py")
