"""Find the line of a configuration file that an error is about."""

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

from ..errors import ConfigError
from .sources import FileTables
from .spelling import folded, with_plain_keys
from .validation import merge

_MOST_LINES_TRIED = 50
_MOST_CHARACTERS_PARSED = 2**21


def with_line(error: ConfigError, layers: Sequence[Mapping[str, Any]]) -> ConfigError:
    """The same error if what it names comes from a flag, or from no file."""
    try:
        plain = [with_plain_keys(layer) for layer in layers]
    except ConfigError:
        return error
    message, merged = str(error), reduce(merge, plain, dict[str, Any]())
    key = _key_named_in(message, merged) or _key_quoted_in(message, merged)
    setters = [layer for layer, tables in zip(layers, plain, strict=True) if _has(tables, key)]
    if key and isinstance(file := setters[-1], FileTables) and (line := _line_of(key, file.text)):
        return ConfigError(f"{file.path}, line {line}: {error}")
    return error


def _key_named_in(message: str, tables: Mapping[str, Any]) -> list[str]:
    """Messages start with a table's dotted name, and name the key before any suggestion."""
    rest = _before_advice(message)
    key: list[str] = []
    node: Any = tables
    while isinstance(node, Mapping):
        mentions = {
            name: found
            for name in node
            if (found := re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", rest, re.IGNORECASE))
        }
        if not mentions:
            # A whole table is at fault only if the message is about its name.
            return key if key and (key[-1] + "'" in message or f"'{key[-1]}" in message) else []
        name = min(mentions, key=lambda name: (mentions[name].start(), -len(name)))
        key.append(name)
        node, rest = node[name], rest[mentions[name].end() :]
    return key


def _key_quoted_in(message: str, tables: Mapping[str, Any]) -> list[str]:
    """A plugin's check knows a key's name, and not the table that it came from."""
    quoted = re.findall(r"(?:setting|argument|argument of \w+) '([\w.]+)'", _before_advice(message))
    keys = [k for k in _keys(tables) for name in quoted if f".{'.'.join(k)}".endswith(f".{name}")]
    return keys[0] if len(keys) == 1 else []


def _keys(tables: Mapping[str, Any]) -> Iterator[list[str]]:
    for name, value in tables.items():
        rests = _keys(value) if isinstance(value, Mapping) else [[]]
        yield from ([str(name), *rest] for rest in rests)


def _before_advice(message: str) -> str:
    return re.split(r"Did you mean|Choices:|That key belongs|To choose", message)[0]


def _has(tables: Any, key: Sequence[str]) -> bool:
    for name in key:
        if not isinstance(tables, Mapping) or name not in tables:
            return False
        tables = tables[name]
    return True


def _line_of(key: Sequence[str], text: str) -> int | None:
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
        if _has(with_plain_keys(before), key):
            break
        found = index + 1
    return found
