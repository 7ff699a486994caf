"""A worker's imports, which take seconds."""

import gc
import sys
from collections.abc import Iterable
from pkgutil import resolve_name


def import_and_freeze(names: Iterable[str]) -> None:
    """The collector would take a fifth of the time, and visit all this again in each later pass."""
    gc.disable()
    try:
        for name in names:
            resolve_name(name)
        if not _has_weights():
            gc.freeze()
    finally:
        gc.enable()


def _has_weights() -> bool:
    """Of a model that was built on import. Frozen in a cycle, they could never be freed."""
    torch, kinds = sys.modules.get("torch"), set(map(type, gc.get_objects()))
    return torch is not None and any(issubclass(kind, torch.nn.Parameter) for kind in kinds)
