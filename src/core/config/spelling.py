"""The other ways in which people write keys and values."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from ..errors import ConfigError, Key
from .limits import parse_toml

_DTYPES = {
    **dict.fromkeys(("bf16",), "bfloat16"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
}
_LISTS = ("metrics", "backends", "resolutions", "devices")
_WORDS = ("device", "dtype", "matmul_precision", "executor")


def folded(key: str) -> str:
    return key.lower().replace("-", "_")


def with_plain_keys(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Our own keys in lower case. Names of variants, variables and torch's settings stay."""
    tables = _folded_table(tables, ())
    for name in tables.keys() & {"run", "workload", "sweep"}:
        tables[name] = _folded_table(tables[name], (name,))
    if isinstance(variants := tables.get("backends"), Mapping):
        tables["backends"] = {name: _plain_variant(name, v) for name, v in variants.items()}
    return dict(tables)


def plain_setting(key: str, value: Any) -> Any:
    """The value of a key of `[run]`."""
    if key in _LISTS and isinstance(value, str | int):
        value = [item.strip() for item in str(value).split(",") if item.strip()]
    if key == "devices" and isinstance(value, list):
        indices = (str(item).lower().removeprefix("cuda:") for item in value)
        return [int(index) if re.fullmatch(r"\d{1,9}", index) else index for index in indices]
    if key in _WORDS and isinstance(value, str):
        word = value.strip().lower().removeprefix("torch.")
        return _DTYPES.get(word, word) if key == "dtype" else word
    return value


def unquoted(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are a number or a boolean in quotes, such as "1024", as what they spell."""
    spelt = {}
    for key, text in values.items():
        with suppress(tomllib.TOMLDecodeError, ConfigError):
            value = parse_toml(f"value = {text.lower()}")["value"] if type(text) is str else None
            if isinstance(value, int | float):
                spelt[key] = value
    return spelt


def as_registered(name: str, names: Iterable[str]) -> str:
    """The name in the letter case that it was registered in."""
    matches = [known for known in names if known.lower() == name.lower()]
    return matches[0] if matches and name not in matches else name


def _plain_variant(name: str, variant: Any) -> Any:
    variant = _folded_table(variant, ("backends", name))
    for key in variant.keys() & {"options", "sweep"} if isinstance(variant, dict) else ():
        variant[key] = _folded_table(variant[key], ("backends", name, key))
    return variant


def _folded_table(table: Any, where: Key) -> Any:
    if not isinstance(table, Mapping):
        return table
    plain = {}
    for key, value in table.items():
        if folded(key) in plain:
            raise ConfigError.at((*where, key), f"{key} is given twice, in different spellings")
        plain[folded(key)] = value
    return plain
