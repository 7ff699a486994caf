"""Keep named functions out of Dynamo's graphs."""

import inspect
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from .. import ConfigError


class KeptEager:
    """Swaps in `torch.compiler.disable` versions of functions, and only for a while."""

    def __init__(self, names: Sequence[str]) -> None:
        self._swaps: list[tuple[Any, str, Any, Any]] = []
        for name in names:
            function = resolve_function(name)
            disabled = torch.compiler.disable(function)
            for owner, attribute, stored in _references(name, function):
                wrapped = staticmethod(disabled) if isinstance(stored, staticmethod) else disabled
                self._swaps.append((owner, attribute, stored, wrapped))

    @contextmanager
    def applied(self) -> Iterator[None]:
        for owner, attribute, _, disabled in self._swaps:
            setattr(owner, attribute, disabled)
        try:
            yield
        finally:
            for owner, attribute, original, _ in self._swaps:
                setattr(owner, attribute, original)


def resolve_function(name: str) -> Any:
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"keep_eager: cannot find {name!r}: {error}") from None
    if not inspect.isfunction(function):
        raise ConfigError(f"keep_eager: {name!r} is not a Python function or method")
    return function


def _references(name: str, function: Any) -> Iterator[tuple[Any, str, Any]]:
    """Every name for the function: `from x import f` gives each module one of its own."""
    owner = pkgutil.resolve_name(name.replace(":", ".").rpartition(".")[0])
    for holder in owner.__mro__ if inspect.isclass(owner) else list(sys.modules.values()):
        for attribute, stored in list(getattr(holder, "__dict__", {}).items()):
            if stored is function or (type(stored) is staticmethod and stored.__func__ is function):
                yield holder, attribute, stored
