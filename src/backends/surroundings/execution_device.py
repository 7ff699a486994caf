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
    """Anything but one device and no hooks, such as offloading has, is left to diffusers."""
    models = [each for each in vars(pipeline).values() if isinstance(each, nn.Module)]
    devices = {getattr(next(model.parameters(), None), "device", None) for model in models}
    device = devices.pop() if len(devices) == 1 and not _has_hooks(models) else None
    found: torch.device = device or DiffusionPipeline._execution_device.fget(pipeline)
    return found


def _has_hooks(models: list[nn.Module]) -> bool:
    """Without `modules()`, which makes a name for each."""
    waiting: list[Any] = [*models]
    while waiting:
        attributes = vars(layer := waiting.pop())
        if "_hf_hook" in attributes or ("_diffusers_hook" in attributes and hooks_of(layer)):
            return True
        waiting += (child for child in attributes["_modules"].values() if child is not None)
    return False
