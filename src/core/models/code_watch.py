"""Notice a change to a class, a function or a global that a model's code refers to."""

import functools
import inspect
import sys
from collections.abc import Iterator
from itertools import repeat
from types import CodeType, FunctionType, ModuleType, NoneType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ..contract.backend import ChangeKind
from .layer_state import Change
from .torch_private import attention_backend_of_process, global_forward_hooks

_PLAIN = (int, float, str, NoneType)

Site = tuple[Any, str]
"""A class or Python module, and the name of a function or a plain value in it."""


class CodeWatch:
    def __init__(self, module: nn.Module, method: str) -> None:
        layers = list(module.modules())
        processors = [layer.processor for layer in layers if "processor" in vars(layer)]
        entries: list[Site] = [(type(module), method)]
        entries += [(type(layer), "forward") for layer in layers if layer is not module]
        entries += [(type(processor), "__call__") for processor in processors]
        sites = dict.fromkeys(site for entry in dict.fromkeys(entries) for site in sites_of(*entry))
        # diffusers reaches it through a table of functions.
        sites[functional, "scaled_dot_product_attention"] = None
        self._owners, self._names = zip(*sites, strict=True)
        # What a backend installed holds the old function, whatever is traced again.
        self._held = {(type(module), method)} | {
            (type(layer), "forward")
            for layer in layers
            if vars(layer).keys() & {"forward", "_old_forward"}
        }
        # A traced graph calls torch's Python functions by name, so a patch would run twice.
        in_torch = (site for site in sites if site[0].__name__.startswith("torch."))
        self._held |= {site for site in in_torch if isinstance(getattr(*site), FunctionType)}
        self.accept()

    def accept(self) -> None:
        self._values = self._read()
        self._hooks, self._attention = global_forward_hooks(), attention_backend_of_process()

    def changes(self) -> Iterator[tuple[Change, bool]]:
        """Each with whether compiled code could follow it at all."""
        if (values := self._read()) != self._values:
            found = zip(self._owners, self._names, values, self._values, strict=True)
            for owner, name, now, before in found:
                if _replaced_by(now) != _replaced_by(before):
                    kind: ChangeKind = "code" if callable(before) else "settings"
                    change = Change(kind, f"{owner.__name__}.{name} was replaced")
                    yield change, (owner, name) not in self._held
        if global_forward_hooks() != self._hooks:
            yield Change("hooks", "hooks on all modules were added or removed"), True
        if (attention := attention_backend_of_process()) != self._attention:
            yield Change("settings", f"diffusers' attention backend is now {attention}"), True

    def _read(self) -> list[Any]:
        return [*map(getattr, self._owners, self._names, repeat(None))]


@functools.cache
def sites_of(kind: type, method: str) -> list[Site]:
    """The method, and all that it reaches by name, short of torch's own insides."""
    sites: dict[Site, None] = {}

    def reach(owner: Any, name: str) -> None:
        value = vars(owner).get(name, ...) if inspect.ismodule(owner) else getattr(owner, name, ...)
        if (owner, name) in sites or not (callable(value) or isinstance(value, _PLAIN)):
            return
        sites[owner, name] = None
        if owner is not kind and owner.__name__.partition(".")[0] == "torch":
            return
        function = inspect.unwrap(value) if isinstance(value, FunctionType) else None
        if not isinstance(function, FunctionType):
            return
        names, home = _names_in(function.__code__), sys.modules.get(function.__module__)
        used = (function.__globals__.get(each) for each in names)
        # Not `torch` itself, whose `randn` people replace for a while to seed it.
        libraries = [each for each in used if isinstance(each, ModuleType) and each is not torch]
        if "functional" in names:
            libraries.append(functional)
        for each in names:
            if owner is kind and not hasattr(nn.Module, each):
                reach(kind, each)
            for place in filter(None, [home, *libraries]):
                reach(place, each)

    reach(kind, method)
    return list(sites) or [(kind, method)]


def _replaced_by(function: Any) -> Any:
    """A stage may put a function in another's place that differs only in the stage's own calls."""
    return getattr(function, "replaces", function) if inspect.isfunction(function) else function


def _names_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]
