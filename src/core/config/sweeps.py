"""The grid of values that a `sweep` table spans."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import ConfigError, Key
from .validation import Option, leaves, options_in

Axis = list[Option]
"""One swept key: an option for each of its values."""


def axes_of(sweep: Mapping[str, Any], where: Key) -> list[Axis]:
    axes = []
    for key, path, values in leaves(options_in(sweep, where)):
        if not isinstance(values, list) or not values:
            raise ConfigError.at(key, f"expected a list of values, got {values!r}")
        if len({json.dumps(value, sort_keys=True, default=str) for value in values}) < len(values):
            raise ConfigError.at(key, "a value is listed twice; use --repeats for that")
        axes.append([Option(key, path, value) for value in values])
    return axes


def grid_size(axes: Iterable[list[Any]]) -> int:
    return math.prod(map(len, axes))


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
