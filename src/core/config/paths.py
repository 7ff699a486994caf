"""What the relative paths in a configuration are relative to.

A run stores one as `/the/starting/folder/./as/typed`. That holds from any folder, and still has the
spelling by which rows are identified.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

_MARK = "/./"
_MODULE_FUNCTION = re.compile(r"(\w[\w.]*)(?<!\.py):\w+")
# For these keys, even a bare word is a path.
_PATH_KEYS = ("prompts", "weights", "repository", "lora", "embeddings")
_NAMED_WEIGHTS = ("random", "pretrained")


def relative_to_file(tables: Mapping[str, Any], file: Path) -> tuple[dict[str, Any], list[str]]:
    """The tables of a file, with its paths made absolute, and notes on those that are not."""
    folder, notes = file.absolute().parent, []

    def located(path: str) -> Path:
        return folder / os.path.expanduser(path)  # noqa: PTH111 - pathlib's raises on "~nobody"

    def anchored(key: str, value: str) -> str:
        start, typed = split_start(value)
        if start:
            return restarted(value, Path(start), typed)
        # A bare word stays a name even if a folder is called the same; "./word" is the folder.
        path = _without_function(value)
        if key == "out" or (_looks_like_a_path(path) and os.path.lexists(located(path))):
            return str(located(value))
        if _looks_like_a_path(path) and os.path.lexists(path):
            notes.append(f"{path} is not beside {file}, so it is taken from the current folder.")
            return value
        return str(located(value)) if value.startswith(("./", "../", "~/")) else value

    def restarted(value: str, start: Path, typed: str) -> str:
        if _holds(start, typed):
            return typed if start == Path.cwd() else value
        for other in (folder, Path.cwd()):  # the project has moved
            if _holds(other, typed):
                notes.append(f"{typed} is not in {start}, so it is taken from {other}.")
                return typed if other == Path.cwd() else f"{other}{_MARK}{typed}"
        return value

    return _with_paths_changed(tables, anchored), notes


def with_starting_folder(tables: Mapping[str, Any], sources: Iterable[str]) -> dict[str, Any]:
    """As a run stores them. `sources` are the workloads that are not registered names."""
    here, sources = Path.cwd(), set(sources)

    def marked(key: str, value: str) -> str:
        if key in ("workload", "source"):
            is_path = value in sources
        elif key == "python":  # any other is a version, or is looked up in PATH
            is_path = "/" in value
        else:
            is_path = _looks_like_a_path(value) or (
                key in _PATH_KEYS and value not in _NAMED_WEIGHTS
            )
        is_relative = is_path and not value.startswith("/") and _holds(here, value)
        return f"{here}{_MARK}{value}" if is_relative else value

    return _with_paths_changed(tables, marked)


def as_typed(value: Any) -> Any:
    """A value or a table, without the starting folder of its paths."""
    return _with_texts_changed("", value, lambda _, text: split_start(text)[1])


def split_start(path: str) -> tuple[str, str]:
    """The starting folder, which is empty if the path names none, and the rest."""
    start, mark, typed = path.partition(_MARK)
    return (start, typed) if mark and start.startswith("/") else ("", path)


def _with_paths_changed(
    tables: Mapping[str, Any], change: Callable[[str, str], str]
) -> dict[str, Any]:
    """`change` gets the key and the text of each value that may be a path."""

    def changed(table: Any, *keys: str) -> Any:
        if not isinstance(table, dict):
            return table
        return {k: _with_texts_changed(k, v, change) if k in keys else v for k, v in table.items()}

    result: dict[str, Any] = changed(dict(tables), "workload", "sweep")
    if "run" in result:
        result["run"] = changed(result["run"], "out", "workload", "prompts")
    if isinstance(variants := result.get("backends"), dict):
        result["backends"] = {k: changed(v, "python", "packages") for k, v in variants.items()}
    return result


def _with_texts_changed(key: str, value: Any, change: Callable[[str, str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _with_texts_changed(name, item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_texts_changed(key, item, change) for item in value]
    return change(key, value) if isinstance(value, str) and not key.endswith("prompt") else value


def _looks_like_a_path(value: str) -> bool:
    return "/" in value or "." in value


def _without_function(value: str) -> str:
    return value.rpartition(":")[0] if ".py:" in value else value


def _holds(folder: Path, value: str) -> bool:
    """Whether it has that path, or the code of that `file.py:function` or `module:function`."""
    paths = [_without_function(value)]
    if match := _MODULE_FUNCTION.fullmatch(value):
        module = match[1].replace(".", "/")
        paths += [f"{module}.py", f"{module}/__init__.py"]
    return any(os.path.exists(folder / path) for path in paths)  # noqa: PTH110 - it never raises
