"""What in the weights or hooks of a model's blocks keeps them from being fused."""

from collections.abc import Mapping

import torch
from torch import nn

from ...kernels.linear_8bit import ALIGNMENT, FP8_CAPABILITY
from ...toolkit.hooks import forward_under_hooks, hooks_of
from .stock import HOOKED

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_HOOKS_THAT_MOVE_WEIGHTS = ("offload", "casting", "cp_", "parallel")


def hook_obstacle(model: nn.Module, blocks: Mapping[str, nn.Module]) -> str | None:
    for path, module in {"the model": model, **blocks}.items():
        names = hooks_of(module)
        moves_weights = any(word in name for name in names for word in _HOOKS_THAT_MOVE_WEIGHTS)
        if moves_weights or "_hf_hook" in vars(module):
            return f"{HOOKED} (at {path})"
        if module is not model and forward_under_hooks(module) != type(module).forward.__get__(
            module
        ):
            return f"a replaced method forward (at {path})"
    return None


def shared_weight(model: nn.Module, blocks: Mapping[str, nn.Module]) -> str | None:
    """A block takes its weights over, so no other layer may have them."""
    first_paths: dict[nn.Parameter, str] = {}
    starts = tuple(f"{path}." for path in blocks)
    for path, weight in model.named_parameters(remove_duplicate=False):
        first = first_paths.setdefault(weight, path)
        if first != path and (first.startswith(starts) or path.startswith(starts)):
            return f"a block or layer that is used twice (at {first} and {path})"
    return None


def weight_obstacle(layers: Mapping[str, nn.Module]) -> str | None:
    """Norms may keep their weights in float32, as Wan's do."""
    dtypes, devices = set(), set()
    for path, layer in layers.items():
        for weight in layer.parameters(recurse=False):
            if type(weight) is not nn.Parameter or weight.dtype not in _DTYPES:
                return f"weights of type {type(weight).__name__} in {weight.dtype} (at {path})"
            devices.add(weight.device)
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
                dtypes.add(weight.dtype)
            if len(dtypes) > 1 or len(devices) > 1:
                return f"weights in several dtypes or on several devices (at {path})"
    return None


def eight_bit_obstacle(
    layers: Mapping[str, nn.Linear], device: torch.device, precision: str
) -> str | None:
    is_gpu = device.type == "cuda"
    if is_gpu and precision == "fp8" and torch.cuda.get_device_capability(device) < FP8_CAPABILITY:
        return f"fp8 on {torch.cuda.get_device_name(device)}, which has no fp8 arithmetic"
    for path, layer in layers.items():
        if is_gpu and layer.weight.dtype == torch.float32:
            return f"{precision} in a float32 model; use bfloat16 or float16"
        if any(size % ALIGNMENT for size in layer.weight.shape):
            return f"{precision} for sizes that are no multiple of {ALIGNMENT} (at {path})"
    return None
