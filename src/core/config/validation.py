"""Check options against a dataclass, with errors that carry the key where each was written."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from inspect import Signature, signature
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from ..errors import ConfigError, Key, unknown
from .spelling import folded, unquoted

T = TypeVar("T")

MOST_SUSPECTS = 32
"""How many values are tried in turn, to find the one that a plugin refused."""

adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
_signature: Callable[[Any], Signature] = cache(signature)


class Option(NamedTuple):
    """One value that the user gave."""

    key: Key
    """Where it was written, such as `backends.inductor.sweep.config.epilogue_fusion`."""
    path: Key
    """What it sets, such as `config.epilogue_fusion`."""
    value: Any


def options_in(table: object, where: Key) -> list[Option]:
    if not isinstance(table, Mapping):
        raise ConfigError.at(where, f"expected a table, got {table!r}")
    return [Option((*where, str(name)), (str(name),), value) for name, value in table.items()]


def leaves(options: Iterable[Option]) -> Iterator[Option]:
    """One for each value that is no table."""
    for key, path, value in options:
        if isinstance(value, Mapping):
            yield from leaves(Option((*key, k), (*path, k), v) for k, v in value.items())
        else:
            yield Option(key, path, value)


def as_table(options: Iterable[Option], base: Mapping[str, Any]) -> dict[str, Any]:
    """Later options override earlier ones, and all override `base`."""
    table = dict(base)
    for _, path, value in options:
        for name in reversed(path):
            value = {name: value}
        table = merge(table, value)
    return table


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `over` laid on top, table by table."""
    merged = dict(base)
    for key, value in over.items():
        both_tables = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both_tables else value
    return merged


def as_plain_data(value: Any) -> Any:
    """As it can be stored: a date or a path becomes text, as it does in `validate`."""
    if isinstance(value, Mapping):
        return {key: as_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain_data(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)


def validate(
    kind: type[T], given: Sequence[Option], where: Key, defaults: Mapping[str, Any] | None = None
) -> T:
    """Build the dataclass `kind`. An error that no single option causes is about `where`."""
    names = {folded(name): name for name in _signature(kind).parameters}
    options, base = [], defaults or {}
    for key, (name, *rest), value in given:
        if folded(name) not in names:
            raise ConfigError.at(key, unknown("key", name, names.values()))
        try:
            json.dumps(value, allow_nan=False, default=str)
        except ValueError:
            raise ConfigError.at(key, f"expected a finite number, got {value!r}") from None
        options.append(Option(key, (names[folded(name)], *rest), value))
    try:
        return _build(kind, as_table(options, base))
    except ValidationError as error:
        problems = error.errors()
    if field := problems[0]["loc"][:1]:
        keys = [(*where, str(field[0])), *(each.key for each in options if each.path[:1] == field)]
        raise ConfigError.at(keys[-1], _type_mismatch(problems))
    problem = problems[0]["msg"]
    key = _first_to_cause(problem, kind, options, base) or where
    raise ConfigError.at(key, problem.removeprefix("Value error, "))


def _build(kind: type[T], values: dict[str, Any]) -> T:
    try:
        # Strict JSON validation takes a table for a dataclass, but not "no" for a boolean.
        built: T = adapter(kind).validate_json(json.dumps(values, default=str), strict=True)
    except ValidationError as error:
        refused = {str(problem["loc"][0]) for problem in error.errors() if problem["loc"]}
        if spelt := unquoted({key: values.get(key) for key in refused}):
            return _build(kind, values | spelt)
        raise
    return built


def _first_to_cause(
    problem: str, kind: type[Any], options: Sequence[Option], base: Mapping[str, Any]
) -> Key | None:
    """`__post_init__` raises free text, so take options back, last first, until that changes."""
    suspects = list(leaves(options))
    for count in range(len(suspects))[::-1][:MOST_SUSPECTS]:
        try:
            _build(kind, as_table(suspects[:count], base))
        except ValidationError as error:
            if error.errors()[0]["msg"] == problem:
                continue
        return suspects[count].key
    return None


def _type_mismatch(problems: list[ErrorDetails]) -> str:
    first = problems[0]
    # A union yields one problem for each of its members.
    wanted = dict.fromkeys(
        problem["msg"].removeprefix("Input should be ")
        for problem in problems
        if problem["loc"][:1] == first["loc"][:1]
    )
    return f"expected {' or '.join(wanted)}, got {first['input']!r}"
