"""Name what differs between two nested tables."""

from collections.abc import Iterator
from typing import Any


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            if (name in old) != (name in new) and old.get(name) is new.get(name):
                yield f"{key}.{name} was {'removed' if name in old else 'added'}".lstrip(".")
            yield from differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield f"{key} was {_shown(old)}, and is now {_shown(new)}"


def _shown(value: Any) -> str:
    return "unset" if value is None else "set" if isinstance(value, dict) else repr(value)[:120]
