"""Check plain data against a dataclass, with errors that name the key and the nearest choice."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from inspect import signature
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from ..errors import ConfigError, unknown
from .spelling import folded, unquoted

T = TypeVar("T")

adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def validate(kind: type[T], values: object, where: str) -> T:
    """Build the dataclass `kind` from `values`, the table at the dotted key `where`."""
    if not isinstance(values, Mapping):
        raise ConfigError(f"{where}: expected a table, got {values!r}")
    names = list(signature(kind).parameters)
    by_folded = {folded(name): name for name in names}
    values = {by_folded.get(folded(key)) or str(key): value for key, value in values.items()}
    for key, value in values.items():
        if key not in names:
            raise ConfigError(f"{where}: {unknown('key', key, names)}")
        try:
            json.dumps(value, allow_nan=False, default=str)
        except ValueError:
            raise ConfigError(f"{where}.{key}: expected a finite number, got {value!r}") from None
    try:
        # Strict JSON validation takes a table for a dataclass, but not "no" for a boolean.
        built: T = adapter(kind).validate_json(json.dumps(values, default=str), strict=True)
    except ValidationError as error:
        refused = {str(problem["loc"][0]) for problem in error.errors() if problem["loc"]}
        if spelt := unquoted({key: values.get(key) for key in refused}):
            return validate(kind, {**values, **spelt}, where)
        raise ConfigError(_explain(error.errors(), where)) from None
    return built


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


def _explain(problems: list[ErrorDetails], where: str) -> str:
    first = problems[0]
    if not first["loc"]:
        return f"{where}: {first['msg'].removeprefix('Value error, ')}"
    key = first["loc"][0]
    # A union yields one problem for each of its members.
    wanted = dict.fromkeys(
        problem["msg"].removeprefix("Input should be ")
        for problem in problems
        if problem["loc"][:1] == (key,)
    )
    return f"{where}.{key}: expected {' or '.join(wanted)}, got {first['input']!r}"
