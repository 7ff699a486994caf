"""What in the weights, hooks or attention of a model's blocks keeps them from being fused."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from accelerate.hooks import CpuOffload
from diffusers import AttentionBackendName
from torch import nn

from ...kernels.architectures import thresholds_for
from ...kernels.linear_8bit import ALIGNMENT
from ...toolkit.fused.dense import cast_obstacle
from ...toolkit.fused.loras import adapter_obstacle
from ...toolkit.hooks import forward_under_hooks, hooks_of
from ...toolkit.models import attention_backend_of_process
from ...toolkit.quantised import QuantisedLinear, QuantisedWeight, quantising_obstacle
from ...toolkit.quantised.checkpoints import compute_dtype, format_of, is_convertible
from .arguments import refusal
from .class_patches import patch_of

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_HOOKS_THAT_MOVE_WEIGHTS = ("offload", "casting", "parallel")


def hook_obstacle(model: nn.Module, blocks: Mapping[str, nn.Module]) -> str | None:
    for path, module in model.named_modules():
        names = hooks_of(module)
        moves_weights = any(word in name for name in names for word in _HOOKS_THAT_MOVE_WEIGHTS)
        hook = vars(module).get("_hf_hook")
        if moves_weights or (hook and (path or not isinstance(hook, CpuOffload))):
            advice = "; the option offload replaces them" if "group_offloading" in names else ""
            return f"hooks that offload or cast weights (at {path or 'the model'}){advice}"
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


def lora_obstacle(adapters: Mapping[str, nn.Module]) -> str | None:
    for path, adapter in adapters.items():
        if obstacle := adapter_obstacle(adapter):
            return f"{obstacle} (at {path})"
    patches = (patch_of(kind, ()) for kind in set(map(type, adapters.values())))
    return next((f"a patched LoRA: {patch}" for patch in patches if patch), None)


def weight_obstacle(
    layers: Mapping[str, nn.Module], placed: Collection[nn.Module] = (), converts: bool = False
) -> str | None:
    """Norms may keep their weights in float32, as Wan's do. Those of `placed` may be anywhere."""
    dtypes, devices = set(), set()
    for path, layer in layers.items():
        if quantised := format_of(layer):
            if converts and is_convertible(layer):
                dtypes.add(compute_dtype(layer))
                continue
            advice = "; fused-fp8 and fused-int8 convert them" if is_convertible(layer) else ""
            return f"weights that are quantised, as {quantised} (at {path}){advice}"
        for name, weight in layer.named_parameters(recurse=False):
            if type(weight) not in (nn.Parameter, QuantisedWeight) or weight.dtype not in _DTYPES:
                return f"weights of type {type(weight).__name__} in {weight.dtype} (at {path})"
            if name != "weight" or layer not in placed:
                devices.add(weight.device)
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
                dtypes.add(weight.dtype)
            if len(dtypes) > 1 or len(devices) > 1:
                return f"weights in several dtypes or on several devices (at {path})"
    return None


def eight_bit_obstacle(
    layers: Mapping[str, nn.Linear], device: torch.device, operands: torch.dtype | None
) -> str | None:
    """With no `operands`, a stage may have put layers in 8 bits."""
    for path, layer in layers.items():
        is_in_8_bits = isinstance(layer, QuantisedLinear)
        if operands and not is_in_8_bits:
            if obstacle := quantising_obstacle(layer, operands, device):
                return f"8 bits here: {obstacle} (at {path})"
            if layer.in_features % ALIGNMENT or layer.out_features % ALIGNMENT:
                return f"8 bits for sizes that are no multiple of {ALIGNMENT} (at {path})"
        is_wide = device.type == "cuda" and compute_dtype(layer) == torch.float32
        if (operands or is_in_8_bits) and is_wide:
            return "8 bits in a float32 model; use bfloat16 or float16"
    if operands and layers and not thresholds_for(device):  # Hopper has room for any cast
        widest = max(layers.values(), key=lambda each: each.in_features)
        if obstacle := cast_obstacle(device, operands, compute_dtype(widest), widest.in_features):
            return f"8 bits here: {obstacle}"
    return None


def attention_backend_of(target: str, layers: Mapping[str, nn.Module]) -> Any:
    """The one of diffusers' that was chosen for the layers or for the process, if any."""
    of_process = attention_backend_of_process()
    default = None if of_process == "native" else of_process
    backends: dict[Any, str] = {}
    for path, processor in _processors(layers).items():
        if hasattr(processor, "_attention_backend"):  # HunyuanDiT's has no choice
            backend = processor._attention_backend or default
            backends[backend and AttentionBackendName(backend)] = path
    if len(backends) > 1:
        chosen, path = next(each for each in backends.items() if each[0])
        raise refusal(
            target, f"the attention backend {chosen.value} in only some layers (at {path})"
        )
    return next(iter(backends), None)


def parallel_config_of(layers: Mapping[str, nn.Module]) -> Any:
    """What diffusers' `enable_parallelism` gave their attention, if it was called."""
    configs = (getattr(each, "_parallel_config", None) for each in _processors(layers).values())
    return next(filter(None, configs), None)


def _processors(layers: Mapping[str, nn.Module]) -> dict[str, Any]:
    return {path: each.processor for path, each in layers.items() if "processor" in vars(each)}
