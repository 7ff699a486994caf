"""What in a known model keeps it from being fused. Each is found before anything is changed."""

from typing import Any

import torch
from torch import nn

from ...kernels.linear_8bit import ALIGNMENT, FP8_CAPABILITY
from ...toolkit.models import is_replaced
from .stock import HOOKED, Stock, layers_in

_REQUIRED_CONFIG = {"activation_fn": "gelu-approximate", "act_fn": "silu"}
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def model_obstacle(model: Any, stock: Stock) -> str | None:
    for key, required in _REQUIRED_CONFIG.items():
        if model.config.get(key, required) != required:
            return f"{key} = {model.config[key]!r}"
    if others := set(model.config.get("up_block_types", ())) - {"UpDecoderBlock2D"}:
        return f"the decoder block {min(others)}"
    if is_replaced(model, "forward"):
        return HOOKED
    layers = dict(layers_in(model))
    return stock.departure(layers) or stock.other_weight(layers) or _weight_obstacle(layers)


def eight_bit_obstacle(model: Any, device: torch.device, precision: str) -> str | None:
    if device.type == "cuda":
        if precision == "fp8" and torch.cuda.get_device_capability(device) < FP8_CAPABILITY:
            return f"fp8 on {torch.cuda.get_device_name(device)}, which has no fp8 arithmetic"
        if model.dtype == torch.float32:
            return f"{precision} in a float32 model; use bfloat16 or float16"
    for path, layer in layers_in(model):
        sizes = layer.weight.shape if isinstance(layer, nn.Linear) and "blocks." in path else ()
        if any(size % ALIGNMENT for size in sizes):
            return f"{precision} for sizes that are no multiple of {ALIGNMENT} (at {path})"
    return None


def _weight_obstacle(layers: dict[str, nn.Module]) -> str | None:
    kinds = set()
    for path, layer in layers.items():
        for weight in layer.parameters(recurse=False):
            if type(weight) is not nn.Parameter or weight.dtype not in _DTYPES:
                return f"weights of type {type(weight).__name__} in {weight.dtype} (at {path})"
            kinds.add((weight.dtype, weight.device))
            if len(kinds) > 1:
                return f"weights in several dtypes or on several devices (at {path})"
    return None
