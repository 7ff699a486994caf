"""diffusers' hooks on a block, such as a step cache's, stay in charge of its fused forward."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ...toolkit.models import is_replaced
from .stock import HOOKED

_HOOKS_THAT_MOVE_WEIGHTS = ("offload", "casting", "cp_", "parallel")


def hook_obstacle(model: nn.Module, blocks: Mapping[str, nn.Module]) -> str | None:
    for path, module in {"the model": model, **blocks}.items():
        names = getattr(vars(module).get("_diffusers_hook"), "hooks", ())
        moves_weights = any(word in name for name in names for word in _HOOKS_THAT_MOVE_WEIGHTS)
        if moves_weights or "_hf_hook" in vars(module):
            return f"{HOOKED} (at {path})"
        if module is not model and _innermost(module)[2] != type(module).forward.__get__(module):
            return f"a replaced method forward (at {path})"
    return None


def install_under_hooks(block: nn.Module, forward: Callable[..., Any]) -> None:
    owner, name, _ = _innermost(block)
    setattr(owner, name, forward)


def _innermost(block: Any) -> tuple[Any, str, Any]:
    """Who calls the block's own forward, under which name, and what is there now."""
    links = getattr(vars(block).get("_diffusers_hook"), "_fn_refs", ())
    owner = links[0] if links and is_replaced(block, "forward") else block
    name = "original_forward" if owner is not block and owner.original_forward else "forward"
    return owner, name, getattr(owner, name)
