"""Where a pipeline runs. diffusers takes milliseconds to say, while the GPU has nothing to do."""

from typing import Any

import torch
from diffusers import DiffusionPipeline
from torch import nn

from ...toolkit.hooks import hooks_of


def execution_device_override(kind: type) -> dict[str, Any]:
    """For a subclass of a pipeline's class, unless that has an answer of its own."""
    names = ("device", "_execution_device")
    is_stock = all(getattr(kind, each, None) is vars(DiffusionPipeline)[each] for each in names)
    return {"_execution_device": property(_execution_device)} if is_stock else {}


def _execution_device(pipeline: Any) -> torch.device:
    """Anything but one GPU and models without hooks, as under offloading, is left to diffusers."""
    models = [each for each in vars(pipeline).values() if isinstance(each, nn.Module)]
    devices = {getattr(next(model.parameters(), None), "device", None) for model in models}
    device: torch.device | None = devices.pop() if len(devices) == 1 else None
    if device and device.type == "cuda" and not any(map(_has_hooks, models)):
        return device
    found: torch.device = DiffusionPipeline._execution_device.fget(pipeline)
    return found


def _has_hooks(model: nn.Module) -> bool:
    return "_hf_hook" in vars(model) or bool(hooks_of(model))
