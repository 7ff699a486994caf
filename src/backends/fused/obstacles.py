"""What in the weights, hooks or attention of a model's blocks keeps them from being fused."""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers import AttentionBackendName
from torch import nn

from ...kernels.linear_8bit import ALIGNMENT
from ...toolkit.hooks import forward_under_hooks, hooks_of
from ...toolkit.models import attention_backend_of_process
from ...toolkit.quantised import QuantisedWeight, quantising_obstacle
from .arguments import refusal

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_HOOKS_THAT_MOVE_WEIGHTS = ("offload", "casting", "cp_", "parallel")


def hook_obstacle(model: nn.Module, blocks: Mapping[str, nn.Module]) -> str | None:
    for path, module in model.named_modules():
        names = hooks_of(module)
        moves_weights = any(word in name for name in names for word in _HOOKS_THAT_MOVE_WEIGHTS)
        if moves_weights or "_hf_hook" in vars(module):
            return f"hooks that offload or cast weights (at {path or 'the model'})"
        if path in blocks and forward_under_hooks(module) != type(module).forward.__get__(module):
            return f"a replaced method forward (at {path})"
    return None


def shared_weight(model: nn.Module, blocks: Mapping[str, nn.Module]) -> str | None:
    """A block merges or quantises its weights, so no other layer may have them."""
    first_paths: dict[nn.Parameter, str] = {}
    starts = tuple(f"{path}." for path in blocks)
    for path, weight in model.named_parameters(remove_duplicate=False):
        first = first_paths.setdefault(weight, path)
        if first != path and (first.startswith(starts) or path.startswith(starts)):
            return f"a block or layer is used twice (at {first} and {path})"
    return None


def weight_obstacle(layers: Mapping[str, nn.Module]) -> str | None:
    """Norms may keep their weights in float32, as Wan's do."""
    dtypes, devices = set(), set()
    for path, layer in layers.items():
        for weight in layer.parameters(recurse=False):
            if type(weight) not in (nn.Parameter, QuantisedWeight) or weight.dtype not in _DTYPES:
                return f"weights of type {type(weight).__name__} in {weight.dtype} (at {path})"
            devices.add(weight.device)
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
                dtypes.add(weight.dtype)
            if len(dtypes) > 1 or len(devices) > 1:
                return f"weights in several dtypes or on several devices (at {path})"
    return None


def eight_bit_obstacle(
    layers: Mapping[str, nn.Linear], device: torch.device, operands: torch.dtype
) -> str | None:
    for path, layer in layers.items():
        if obstacle := quantising_obstacle(layer, operands, device):
            return f"8 bits here: {obstacle} (at {path})"
        if any(size % ALIGNMENT for size in layer.weight.shape):
            return f"8 bits for sizes that are no multiple of {ALIGNMENT} (at {path})"
    return None


def attention_backend_of(target: str, layers: Mapping[str, nn.Module]) -> Any:
    """The one of diffusers' that was chosen for the layers or for the process, if any."""
    of_process = attention_backend_of_process()
    default = None if of_process == "native" else of_process
    processors = {k: v.processor for k, v in layers.items() if "processor" in vars(v)}
    backends: dict[Any, str] = {}
    for path, processor in processors.items():
        if getattr(processor, "_parallel_config", None) is not None:
            raise refusal(target, f"attention that is split among GPUs (at {path})")
        if hasattr(processor, "_attention_backend"):  # HunyuanDiT's has no choice
            backend = processor._attention_backend or default
            backends[backend and AttentionBackendName(backend)] = path
    if len(backends) > 1:
        chosen, path = next(each for each in backends.items() if each[0])
        raise refusal(
            target, f"the attention backend {chosen.value} in only some layers (at {path})"
        )
    return next(iter(backends), None)
