"""Read configuration tables from a TOML file and from `KEY=VALUE` assignments."""

import codecs
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from .limits import LARGEST_FILE_BYTES, parse_toml
from .spelling import with_plain_keys
from .syntax import explained

DEFAULT_FILE = Path("bench.toml")


class FileTables(dict[str, Any]):
    """Tables that remember their file, so that an error can name its line."""

    def __init__(self, path: Path, text: str) -> None:
        try:
            tables = parse_toml(text)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
        super().__init__(with_plain_keys(tables))
        self.path, self.text = path, text
        self.notes: list[str] = []


def read_file(path: Path | None) -> dict[str, Any]:
    """The tables of `path`, or of `./bench.toml` if no path is given and that exists."""
    if path is None and not DEFAULT_FILE.exists():
        return {}
    path = path or DEFAULT_FILE
    try:
        with path.open("rb") as file:
            raw = file.read(LARGEST_FILE_BYTES + 1)
        if len(raw) > LARGEST_FILE_BYTES:
            raise ConfigError(f"{path} is larger than the limit of 1 MiB")
        text = re.sub(r"\r\n?", "\n", raw.decode(_encoding(raw)))
        tables = FileTables(path, text)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {explained(error, text)}") from None
    _anchor_paths(tables, path.absolute().parent)
    return tables


def read_assignment(text: str) -> dict[str, Any]:
    """The tables that `KEY=VALUE` sets. A value that is not TOML is taken as text."""
    key, equals, literal = text.partition("=")
    try:
        node = _parse_flag(f"{key} = 0") if equals else {}
    except tomllib.TOMLDecodeError:
        node = {}
    if not node:
        raise ConfigError(f"--set {text!r}: expected KEY=VALUE, such as workload.height=512")
    try:
        value = _parse_flag(f"value = {literal}")["value"]
    except tomllib.TOMLDecodeError:
        value = literal
    tables = node
    while isinstance(node[name := next(iter(node))], dict):
        node = node[name]
    node[name] = value
    return tables


def _parse_flag(text: str) -> dict[str, Any]:
    try:
        return parse_toml(text)
    except ConfigError as error:
        raise ConfigError(f"--set: {error}") from None


def _encoding(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # TOML starts with an ASCII character, half of which is zero in UTF-16.
    return {0: "utf-16-be", 1: "utf-16-le"}.get(raw[:2].find(0), "utf-8-sig")


def _anchor_paths(tables: FileTables, folder: Path) -> None:
    """Make the file's relative paths relative to the file."""

    def located(path: str) -> Path:
        return folder / os.path.expanduser(path)  # noqa: PTH111 - pathlib's raises on "~nobody"

    def anchored(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: anchored(name, item) for name, item in value.items()}
        if isinstance(value, list):
            return [anchored(key, item) for item in value]
        if not isinstance(value, str) or key.endswith("prompt"):
            return value
        # A bare word stays a name even if a folder is called the same; "./word" is the folder.
        file = value.rpartition(":")[0] if ".py:" in value else value
        may_be_path = "/" in file or "." in file
        is_there = may_be_path and os.path.exists(located(file))  # noqa: PTH110
        if is_there or value.startswith(("./", "../", "~/")) or key == "out":
            return str(located(value))
        if may_be_path and os.path.exists(file):  # noqa: PTH110
            tables.notes.append(
                f"{file} is not beside {tables.path}, so it is taken from the current folder."
            )
        return value

    def anchor(table: Any, keys: Iterable[str]) -> None:
        for key in table.keys() & keys if isinstance(table, dict) else ():
            table[key] = anchored(key, table[key])

    anchor(tables, ("workload", "sweep"))
    anchor(tables.get("run"), ("out", "workload"))
    for variant in tables["backends"].values() if isinstance(tables.get("backends"), dict) else ():
        anchor(variant, ("python", "packages"))
