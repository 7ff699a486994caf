"""Keep named functions out of Dynamo's graphs."""

import ast
import inspect
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import nn

from .. import ConfigError
from ..toolkit.models import forward_hooks


class KeptEager:
    """Swaps in `torch.compiler.disable` versions of functions, and only for a while."""

    def __init__(self, names: Sequence[str]) -> None:
        self._swaps: list[tuple[Any, str, Any, Any]] = []
        self._hooks = [name for name in names if _is_nested_function(name)]
        for name in (name for name in names if name not in self._hooks):
            function = resolve_function(name)
            disabled = torch.compiler.disable(function)
            for owner, attribute, stored in _references(name, function):
                wrapped = staticmethod(disabled) if isinstance(stored, staticmethod) else disabled
                self._swaps.append((owner, attribute, stored, wrapped))

    def disable_hooks(self, module: nn.Module) -> None:
        """A function defined within another has no name to swap; it is found where it is hooked."""
        disabled: dict[Any, Any] = {}
        for table in (table for layer in module.modules() for table in forward_hooks(layer)):
            for key, hook in table.items():
                if inspect.isfunction(hook) and f"{hook.__module__}:{hook.__name__}" in self._hooks:
                    table[key] = disabled.setdefault(hook, torch.compiler.disable(hook))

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


def _is_nested_function(name: str) -> bool:
    place, _, function = name.partition(":")
    try:
        module = import_module(place)
        nodes = ast.walk(ast.parse(inspect.getsource(module)))
    except (ImportError, OSError, TypeError, ValueError):
        return False
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    return function in defined and not hasattr(module, function)


def _references(name: str, function: Any) -> Iterator[tuple[Any, str, Any]]:
    """Every name for the function: `from x import f` gives each module one of its own."""
    owner = pkgutil.resolve_name(name.replace(":", ".").rpartition(".")[0])
    for holder in owner.__mro__ if inspect.isclass(owner) else list(sys.modules.values()):
        for attribute, stored in list(getattr(holder, "__dict__", {}).items()):
            if stored is function or (type(stored) is staticmethod and stored.__func__ is function):
                yield holder, attribute, stored
