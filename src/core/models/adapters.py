"""The layers with which peft wraps a model's own, for a LoRA or any other adapter."""

from typing import Any

from torch import Tensor, nn

from .torch_private import forward_hooks


def is_adapter(layer: nn.Module) -> bool:
    return hasattr(type(layer), "get_base_layer")


def is_merged_adapter(layer: Any) -> bool:
    """peft then runs the base layer alone. With adapters disabled, it would unmerge them first."""
    is_merged = is_adapter(layer) and layer.merged and not layer.disable_adapters
    return is_merged and not any(forward_hooks(layer))


def is_idle_adapter(layer: Any) -> bool:
    """It is disabled, or none of the active adapters is on this layer."""
    is_active = set(layer.active_adapters) & set(layer._all_available_adapter_names())
    is_hooked = any(forward_hooks(layer)) or "forward" in vars(layer)
    return not (layer.merged or is_hooked or (is_active and not layer.disable_adapters))


def without_adapter(layer: Any) -> nn.Module:
    base: nn.Module = layer.get_base_layer() if is_adapter(layer) else layer
    return base


def tensor_scales(layer: nn.Module) -> dict[str, Tensor]:
    """By adapter. `enable_lora_hotswap` makes scales tensors, to write to them like weights."""
    scaling = vars(layer).get("scaling", {}) if is_adapter(layer) else {}
    return {name: scale for name, scale in scaling.items() if isinstance(scale, Tensor)}
