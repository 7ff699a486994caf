"""The hooks with which diffusers and accelerate keep a model's weights off the GPU."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from ..errors import Unsupported

_FIRST_CALL_HOOKS = ("lazy_prefetch_group_offloading", "layer_execution_tracker")
_ANCHOR = "bench_backends_anchor"
_GROUP_HOOKS = ("group_offloading", *_FIRST_CALL_HOOKS, _ANCHOR)


def hooks_of(module: nn.Module) -> dict[str, Any]:
    """diffusers', by name."""
    return dict(getattr(vars(module).get("_diffusers_hook"), "hooks", {}))


def hooks_named(model: nn.Module, name: str) -> Iterator[Any]:
    """Those that diffusers has put on the model and its layers."""
    return (hooks[name] for hooks in map(hooks_of, model.modules()) if name in hooks)


def accelerate_hooks(module: nn.Module) -> list[Any]:
    hook = getattr(module, "_hf_hook", None)
    return list(getattr(hook, "hooks", [hook])) if hook else []


def is_group_offloaded(model: nn.Module) -> bool:
    return any(hooks_named(model, "group_offloading"))


def offloading_device(model: nn.Module) -> torch.device | None:
    """Where it runs, if it is offloaded."""
    for hook in hooks_named(model, "group_offloading"):
        return torch.device(hook.group.onload_device)
    for hook in chain.from_iterable(map(accelerate_hooks, model.modules())):
        if (device := getattr(hook, "execution_device", None)) is not None:
            return torch.device(device)
    return None


def anchor_forwards(model: nn.Module) -> None:
    """Call it before wrapping a `forward`, which might otherwise last for only one call.

    Streamed group offloading has hooks that remove themselves after the first. diffusers then
    resets `forward`, unless another hook lies outside them.
    """
    for layer in model.modules():
        if any(name in _FIRST_CALL_HOOKS for name in list(hooks_of(layer))[-1:]):
            from diffusers.hooks import ModelHook

            vars(layer)["_diffusers_hook"].register_hook(ModelHook(), _ANCHOR)


def remove_group_offloading(name: str, model: nn.Module) -> Callable[[], None]:
    """Leaves the model on the host, and returns what offloads it again.

    That makes new hooks, since the old ones would hold a pinned copy of every weight.
    """
    from diffusers.hooks.group_offloading import _apply_group_offloading

    hooks = list(hooks_named(model, "group_offloading"))
    if any(hook.group.offload_to_disk_path for hook in hooks):
        raise Unsupported(f"{name} is offloaded to disk, where this backend cannot reach it")
    for layer in model.modules():
        for hook_name in reversed(hooks_of(layer)):
            if hook_name in _GROUP_HOOKS:
                vars(layer)["_diffusers_hook"].remove_hook(hook_name, recurse=False)
    if any(each.device.type != "cpu" for each in model.parameters()):  # fetched ahead
        model.cpu()
    return partial(_apply_group_offloading, model, hooks[0].config)
