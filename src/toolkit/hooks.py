"""diffusers' hooks on a module, such as a step cache's, stay in charge of its faster forward."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from ..core.contract.backend import Call, Target
from ..core.models.offloading import hooks_of as hooks_of
from .models import is_replaced, observing

_OFFLOADING = ("_hf_hook", "_old_forward")


def has_cache_hook(module: nn.Module) -> bool:
    """Some read the state of another module's hook, and do not say so."""
    return any(
        hook._is_stateful or "cache" in hook.__module__ for hook in hooks_of(module).values()
    )


def forward_under_hooks(module: nn.Module) -> Any:
    return getattr(*_innermost(module))


def install_under_hooks(module: nn.Module, forward: Callable[..., Any]) -> None:
    setattr(*_innermost(module), forward)


def observing_under_hooks(
    module: nn.Module, on_call: Callable[[Call], None]
) -> AbstractContextManager[None]:
    """Sees only the calls that the hooks let through."""
    return observing(*_innermost(module), on_call)


def patched_forward(target: Target, patch: Callable[[], object]) -> Callable[..., Any]:
    """What `patch` makes of the target's `forward`, for a library that assigns that itself.

    Offloading must stay outermost, so `patch` gets the model without it.
    """
    attributes = vars(target.module)
    around = {
        name: attributes.pop(name) for name in ("forward", *_OFFLOADING) if name in attributes
    }
    attributes["forward"] = target.forward
    try:
        patch()
        return target.module.forward
    finally:
        del attributes["forward"]
        attributes.update(around)


def _innermost(module: Any) -> tuple[Any, str]:
    """Who calls the module's own forward, and under which name."""
    links = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())
    owner = links[0] if links and is_replaced(module, "forward") else module
    return (
        owner,
        "original_forward" if owner is not module and owner.original_forward else "forward",
    )
