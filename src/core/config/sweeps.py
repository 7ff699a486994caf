"""The grid of values that a `sweep` table spans."""

import json
import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from ..errors import ConfigError
from .validation import merge

MOST_CELLS = 20_000

Point = dict[str, Any]
"""One value for each swept key, by its dotted name."""


def grid_size(sweep: Mapping[str, Any], where: str) -> int:
    return math.prod(len(values) for _, values in _axes(sweep, where))


def grid(sweep: Mapping[str, Any], where: str) -> Iterator[tuple[Point, dict[str, Any]]]:
    """Each point, and the tables that set its values. With nothing swept, there is one."""
    axes = list(_axes(sweep, where))
    for values in product(*(values for _, values in axes)):
        point, tables = {}, dict[str, Any]()
        for (path, _), value in zip(axes, values, strict=True):
            point[".".join(path)] = value
            for name in reversed(path):
                value = {name: value}
            tables = merge(tables, value)
        yield point, tables


def without(sweep: Any, pinned: Any) -> Any:
    """The table without the keys, at any depth, to which `pinned` gives a value."""
    if not isinstance(sweep, Mapping) or not isinstance(pinned, Mapping):
        return sweep
    kept = {
        key: without(values, pinned.get(key))
        for key, values in sweep.items()
        if key not in pinned or (isinstance(values, Mapping) and isinstance(pinned[key], Mapping))
    }
    return {key: values for key, values in kept.items() if values != {} or key not in pinned}


def _axes(
    sweep: Mapping[str, Any], where: str, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], list[Any]]]:
    for key, values in sweep.items():
        if isinstance(values, Mapping):
            yield from _axes(values, f"{where}.{key}", (*path, key))
            continue
        if not isinstance(values, list) or not values:
            raise ConfigError(f"{where}.{key}: expected a list of values, got {values!r}")
        if len({json.dumps(value, sort_keys=True, default=str) for value in values}) < len(values):
            raise ConfigError(f"{where}.{key}: a value is listed twice; use --repeats for that")
        yield (*path, key), values
