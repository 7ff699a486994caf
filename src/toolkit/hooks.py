"""diffusers' hooks on a module, such as a step cache's, stay in charge of its faster forward."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .models import is_replaced


def hooks_of(module: nn.Module) -> dict[str, Any]:
    """By name."""
    return dict(getattr(vars(module).get("_diffusers_hook"), "hooks", {}))


def has_cache_hook(module: nn.Module) -> bool:
    """Some read the state of another module's hook, and do not say so."""
    return any(
        hook._is_stateful or "cache" in hook.__module__ for hook in hooks_of(module).values()
    )


def forward_under_hooks(module: nn.Module) -> Any:
    return getattr(*_innermost(module))


def install_under_hooks(module: nn.Module, forward: Callable[..., Any]) -> None:
    setattr(*_innermost(module), forward)


def _innermost(module: Any) -> tuple[Any, str]:
    """Who calls the module's own forward, and under which name."""
    links = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())
    owner = links[0] if links and is_replaced(module, "forward") else module
    return (
        owner,
        "original_forward" if owner is not module and owner.original_forward else "forward",
    )
