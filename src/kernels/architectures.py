"""Which GPUs have Gluon kernels of ours, and from what size those beat the libraries'."""

import functools
from typing import NamedTuple

import torch


class Thresholds(NamedTuple):
    fewest_waves: int
    """The libraries have smaller tiles for products that give each multiprocessor fewer."""
    fewest_gelu_inputs: int
    """With fewer, cuBLAS's own GELU for bfloat16 is faster."""


BY_CAPABILITY = {(9, 0): Thresholds(fewest_waves=2, fewest_gelu_inputs=2048)}


@functools.cache
def thresholds_for(device: torch.device) -> Thresholds | None:
    """None for a device that gets only the libraries' kernels and those in plain Triton."""
    is_gpu = device.type == "cuda"
    return BY_CAPABILITY.get(torch.cuda.get_device_capability(device)) if is_gpu else None
