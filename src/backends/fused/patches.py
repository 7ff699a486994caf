"""Changes to a whole class or to every module. A stock model has them too, so it cannot tell."""

from collections.abc import Iterable
from typing import Any

from ...core.models.torch_private import has_global_forward_hooks

# Step caches replace `forward`. Patches for images that tile replace `__init__` or the last.
_METHODS = ("__init__", "__call__", "forward", "_conv_forward")
_LIBRARIES = ("torch", "diffusers")


def patch_to(classes: Iterable[type]) -> str | None:
    if has_global_forward_hooks():
        return "hooks on all modules, such as FlopCounterMode installs"
    for kind in classes:
        for name in _METHODS:
            if not _is_the_librarys(getattr(kind, name, None)):
                return f"a replaced method {kind.__name__}.{name}"
    return None


def _is_the_librarys(method: Any) -> bool:
    """Goes by its globals, since `functools.wraps` copies the name and module of the original."""
    if method is None or method is object.__init__:
        return True
    library = getattr(method, "__globals__", {}).get("__name__", "").partition(".")[0]
    return library in _LIBRARIES and _is_the_librarys(getattr(method, "__wrapped__", None))
