"""Read configuration tables from a TOML file and from `KEY=VALUE` assignments."""

import codecs
import os
import tomllib
from pathlib import Path
from typing import Any

from .errors import ConfigError

DEFAULT_FILE = Path("bench.toml")


def read_file(path: Path | None) -> dict[str, Any]:
    """The tables of `path`, or of `./bench.toml` if no path is given and that exists."""
    if path is None and not DEFAULT_FILE.exists():
        return {}
    path = path or DEFAULT_FILE
    try:
        raw = path.read_bytes()
        is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        tables = tomllib.loads(raw.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    _anchor_paths(tables, path.absolute().parent)
    return tables


def read_assignment(text: str) -> dict[str, Any]:
    """The tables that `KEY=VALUE` sets. A value that is not TOML is taken as text."""
    key, equals, literal = text.partition("=")
    try:
        node = tomllib.loads(f"{key} = 0") if equals else {}
    except tomllib.TOMLDecodeError:
        node = {}
    if not node:
        raise ConfigError(f"--set {text!r}: expected KEY=VALUE, such as workload.height=512")
    try:
        value = tomllib.loads(f"value = {literal}")["value"]
    except tomllib.TOMLDecodeError:
        value = literal
    tables = node
    while isinstance(node[name := next(iter(node))], dict):
        node = node[name]
    node[name] = value
    return tables


def _anchor_paths(tables: dict[str, Any], folder: Path) -> None:
    """Make the file's relative paths relative to the file."""

    def located(path: str) -> Path:
        return folder / os.path.expanduser(path)  # noqa: PTH111 - pathlib's raises on "~nobody"

    def anchor(table: Any, key: str, *, may_be_a_name: bool) -> None:
        if isinstance(table, dict) and isinstance(value := table.get(key), str):
            path = located(value)
            # A bare word stays a name even if a folder is called the same; "./word" is the folder.
            if not may_be_a_name or ("/" in value and path.exists()):
                table[key] = str(path)

    anchor(tables.get("run"), "out", may_be_a_name=False)
    anchor(tables.get("run"), "workload", may_be_a_name=True)
    anchor(tables.get("workload"), "weights", may_be_a_name=True)
    if isinstance(variants := tables.get("backends"), dict):
        for variant in variants.values():
            anchor(variant, "python", may_be_a_name=True)
            if isinstance(variant, dict) and isinstance(packages := variant.get("packages"), list):
                variant["packages"] = [
                    str(located(package)) if str(package).startswith((".", "~")) else package
                    for package in packages
                ]
