"""Offload a workload's pipeline, for a card that it does not fit."""

from typing import Any

import torch
from diffusers.hooks import apply_group_offloading

from ...core.errors import ConfigError
from ..models import bytes_of, offloading_device
from .options import PipelineOptions
from .parts import find_parts, modules_of

_SMALL_BYTES = 2**30
"""A smaller part, such as a VAE, stays on the GPU under group offloading."""


def home_of(options: PipelineOptions, device: torch.device) -> torch.device:
    return torch.device("cpu") if options.offload else device


def offload(pipeline: Any, kind: str, device: torch.device) -> None:
    modules = modules_of(pipeline)
    for name, module in modules.items():
        if offloading_device(module):
            raise ConfigError(f"offload: {name} is offloaded already; leave one of them out")
    if kind == "model":
        if not getattr(pipeline, "model_cpu_offload_seq", None):
            name = type(pipeline).__name__
            raise ConfigError(f"offload: {name} cannot offload whole models; use 'group'")
        pipeline.enable_model_cpu_offload(device=device)
        return
    denoiser = type(find_parts(pipeline)[0].module(pipeline))
    for module in modules.values():
        how: dict[str, Any] = {"use_stream": device.type == "cuda"}
        if type(module) is denoiser:
            apply_group_offloading(module, device, num_blocks_per_group=1, **how)
        elif bytes_of(module) > _SMALL_BYTES:  # an encoder's blocks may lie too deep to be found
            apply_group_offloading(module, device, offload_type="leaf_level", **how)
        else:
            module.to(device)
