"""How large a configuration may be. Beyond these, reading it would take minutes or gigabytes."""

import re
import tomllib
from collections.abc import Mapping
from typing import Any

from ..errors import ConfigError

LARGEST_FILE_BYTES = 2**20
MOST_LEVELS = 32
MOST_KEYS = 2_000
MOST_VALUES = 200_000
MOST_INTEGER_BITS = 128
MOST_RESOLUTIONS = 100
MOST_CELLS = 20_000
MOST_WORKERS = 200_000
LARGEST_COUNTS = {
    "repeats": 1_000,
    "samples": 1_000_000,
    "generations": 100_000,
    "warmup_generations": 100_000,
}

_TOO_DEEP = f"keys and values nest too deeply; the limit is {MOST_LEVELS} levels"
_TOO_LONG = f"a whole number is beyond the limit of {MOST_INTEGER_BITS} bits"
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"?+|'[^'\n]*+'?+)"""
# Comments and strings are matched whole, so that the dots within them do not count.
_TOKEN = re.compile(
    r'''\#.*|"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{0,5}|'{3}(?:[^']|'(?!''))*+'{0,5}|'''
    rf"(?P<too_long>(?:{_KEY_PART}[ \t]*+\.[ \t]*+){{{MOST_LEVELS}}})|{_KEY_PART}"
)


def parse_toml(text: str) -> dict[str, Any]:
    """Looks for long dotted keys first: the parser's cost grows with the square of their length."""
    if any(token["too_long"] for token in _TOKEN.finditer(text)):
        raise ConfigError(_TOO_DEEP)
    try:
        tables = tomllib.loads(text)
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:  # Python's own limit on the digits of a number
        raise ConfigError(_TOO_LONG) from None
    require_small(tables)
    return tables


def require_small(tables: Mapping[str, Any]) -> None:
    """Keys of the tables within a list count as values, since a sweep may list thousands."""
    keys = values = 0
    waiting: list[tuple[Any, int, bool]] = [(tables, 0, False)]
    while waiting:
        node, level, is_listed = waiting.pop()
        if level > MOST_LEVELS:
            raise ConfigError(_TOO_DEEP)
        if isinstance(node, int) and node.bit_length() > MOST_INTEGER_BITS:
            raise ConfigError(_TOO_LONG)
        if not isinstance(node, Mapping | list | tuple):
            continue
        is_listed = is_listed or not isinstance(node, Mapping)
        keys, values = keys + len(node) * (not is_listed), values + len(node)
        if keys > MOST_KEYS:
            raise ConfigError(f"there are more keys than the limit of {MOST_KEYS:,}")
        if values > MOST_VALUES:
            raise ConfigError(f"there are more values than the limit of {MOST_VALUES:,}")
        items = node.values() if isinstance(node, Mapping) else node
        waiting += [(item, level + 1, is_listed) for item in items]


def require_few_cells(cells: int) -> None:
    if cells > MOST_CELLS:
        raise ConfigError(f"this sweep has {cells:,} cells, and the limit is {MOST_CELLS:,}")


def require_counts_in_limits(settings: object) -> None:
    """For `__post_init__`."""
    for name, largest in LARGEST_COUNTS.items():
        if (count := getattr(settings, name, None) or 0) > largest:
            raise ValueError(f"{name} is {count:,}, and the limit is {largest:,}")
