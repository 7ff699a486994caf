"""Changes to a whole class or to every module. A stock model has them too, so it cannot tell."""

import functools
import inspect
import sys
from collections.abc import Collection, Sequence
from types import ModuleType
from typing import Any

from torch import nn

from ...toolkit.models import global_forward_hooks, sites_of

# Step caches replace `forward`, and some patches for images that tile replace `__init__`.
_ENTRIES = ("__init__", "__call__", "forward")
_LIBRARIES = ("torch", "diffusers")


def class_patch(layers: Sequence[nn.Module]) -> str | None:
    """Of these layers' classes, or their attention processors'."""
    if global_forward_hooks():
        return "there are hooks on all modules, such as FlopCounterMode installs"
    processors = [layer.processor for layer in layers if "processor" in vars(layer)]
    kinds = dict.fromkeys(map(type, [*layers, *processors]))
    return next(filter(None, (patch_of(kind, _own_methods(kind)) for kind in kinds)), None)


def patch_of(kind: type, methods: Collection[str]) -> str | None:
    for name in (*_ENTRIES, *methods):
        if not _is_original(kind, name):
            return f"the method {kind.__name__}.{name} was replaced"
    for owner, name in sites_of(kind, "forward" if issubclass(kind, nn.Module) else "__call__"):
        if inspect.ismodule(owner) and _is_foreign(owner, name):
            return f"the function {owner.__name__}.{name} was replaced"
    return None


@functools.cache
def _own_methods(kind: type) -> frozenset[str]:
    """Those that its `forward` may call, such as a convolution's `_conv_forward`."""
    methods = frozenset(name for name, _ in inspect.getmembers(kind, inspect.isfunction))
    return methods.difference(dir(nn.Module), ["reset_parameters"])


def _is_original(kind: type, name: str) -> bool:
    method = getattr(kind, name, None)
    if name == "forward" and method not in (None, nn.Module.forward):
        owner = getattr(method, "__qualname__", "").partition(".")[0]
        if owner not in (base.__name__ for base in kind.__mro__):
            return False
    return _is_the_librarys(method, kind.__module__.partition(".")[0])


def _is_foreign(module: ModuleType, name: str) -> bool:
    if name == "scaled_dot_product_attention":  # fused code hands a replacement every call
        return False
    function, is_in_library = getattr(module, name), module.__name__.startswith(_LIBRARIES)
    if not (is_in_library and inspect.isfunction(function)) or _is_the_librarys(function):
        return False
    return function.__globals__["__name__"].partition(".")[0] not in sys.stdlib_module_names


def _is_the_librarys(method: Any, own_library: str = "torch") -> bool:
    """Goes by its globals, since `functools.wraps` copies the name and module of the original."""
    if method is None or method is object.__init__:
        return True
    library = getattr(method, "__globals__", {}).get("__name__", "").partition(".")[0]
    wrapped = getattr(method, "__wrapped__", None)
    return library in (*_LIBRARIES, own_library) and _is_the_librarys(wrapped, own_library)
