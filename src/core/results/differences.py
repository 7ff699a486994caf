"""Name what differs between two nested tables."""

from collections.abc import Iterator
from typing import Any

_LONGEST = 120


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            if (name in old) != (name in new) and old.get(name) is new.get(name):
                yield f"{key}.{name} was {'removed' if name in old else 'added'}".lstrip(".")
            yield from differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list) and len(repr(old + new)) > _LONGEST:
        gone, come = [x for x in old if x not in new], [x for x in new if x not in old]
        if old != new:
            yield f"{key} had {_shown(gone or old)}, and now has {_shown(come or new)}"
    elif old != new:
        yield f"{key} was {_shown(old)}, and is now {_shown(new)}"


def _shown(value: Any) -> str:
    return "unset" if value is None else "set" if isinstance(value, dict) else repr(value)
