"""Read configuration tables from a TOML file and from `KEY=VALUE`, and find a key's line again."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import ConfigError, Key
from .limits import LARGEST_FILE_BYTES, parse_toml
from .paths import relative_to_file
from .spelling import folded, with_plain_keys

DEFAULT_FILE = Path("bench.toml")

_MOST_LINES_TRIED = 50
_MOST_CHARACTERS_PARSED = 2**21
# How the parser's message starts, what its line holds, and the advice. A | marks where it stopped.
_CAUSES = (
    ("Invalid|Illegal|Expected", "[\u201c\u201d\u201e\u2018\u2019]", "use straight quotes"),
    ("", "\\|[\u00a0\u202f\u3000]", "replace the special space there with a plain one"),
    ("", r"^\s*\[[^\"'#]*\|[+:]", 'quote a name with + or : in it, as in [backends."a+b"]'),
    ("Invalid value", r"\|(?i:true|false)\b", "write true and false in lower case"),
    ("Invalid value", r"=.*\|[^\W\d]", "text needs quotes"),
    ("Unescaped|Invalid hex", r"\\", "put text with a backslash in single quotes"),
)


class FileTables(dict[str, Any]):
    """Tables that remember their file, so that an error can name its line."""

    def __init__(self, path: Path, text: str) -> None:
        try:
            tables = with_plain_keys(parse_toml(text))
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
        tables, self.notes = relative_to_file(tables, path)
        super().__init__(tables)
        self.path, self.text = path, text


def read_file(path: Path | None) -> dict[str, Any]:
    """The tables of `path`, or of `./bench.toml` if no path is given and that exists."""
    if path is None and not DEFAULT_FILE.exists():
        return {}
    path = path or DEFAULT_FILE
    text = read_text(path)
    try:
        return FileTables(path, text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {_explained(error, text)}") from None


def read_text(path: Path) -> str:
    """A file that a person wrote, in UTF-8 or UTF-16, with its line ends as `\\n`."""
    try:
        with path.open("rb") as file:
            raw = file.read(LARGEST_FILE_BYTES + 1)
        if len(raw) > LARGEST_FILE_BYTES:
            raise ConfigError(f"{path} is larger than the limit of 1 MiB")
        return re.sub(r"\r\n?", "\n", raw.decode(json.detect_encoding(raw)))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from None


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


@contextmanager
def naming_lines(layers: Sequence[Mapping[str, Any]]) -> Iterator[None]:
    """Adds the file and line to an error about a key, unless a flag gave the key its value."""
    try:
        yield
    except ConfigError as error:
        setters = [layer for layer in layers if error.key and _has(layer, error.key)]
        file = setters[-1] if setters else None
        if isinstance(file, FileTables) and (line := _line_of(error.key, file.text)):
            raise ConfigError(f"{file.path}, line {line}: {error}", key=error.key) from None
        raise


def _has(table: Any, key: Key) -> bool:
    """In any spelling."""
    return not key or (
        isinstance(table, Mapping)
        and any(folded(str(k)) == folded(key[0]) and _has(v, key[1:]) for k, v in table.items())
    )


def _line_of(key: Key, text: str) -> int | None:
    """The last line with the key's name before which the key is not yet set."""
    lines = text.split("\n")
    candidates = [i for i, line in enumerate(lines) if folded(key[-1]) in folded(line)]
    if len(text) * min(len(candidates), _MOST_LINES_TRIED) > _MOST_CHARACTERS_PARSED:
        return None
    found = None
    for index in candidates[:_MOST_LINES_TRIED]:
        try:
            before = tomllib.loads("".join(f"{line}\n" for line in lines[:index]))
        except tomllib.TOMLDecodeError:
            continue
        if _has(before, key):
            break
        found = index + 1
    return found


def _explained(error: tomllib.TOMLDecodeError, text: str) -> str:
    """The parser says where a file is not TOML, and seldom why."""
    message = str(error)
    if not (place := re.search(r"line (\d+), column (\d+)", message)):
        return message
    line, column = text.split("\n")[int(place[1]) - 1].replace("|", " "), int(place[2]) - 1
    marked = f"{line[:column]}|{line[column:]}"
    for start, sign, advice in _CAUSES:
        if re.match(start, message) and re.search(sign, marked):
            return f"{message}; {advice}"
    return message
