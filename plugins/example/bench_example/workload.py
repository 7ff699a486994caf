"""Imported only in the worker."""

from types import SimpleNamespace

import torch
from torch import nn

from bench_backends import Part, Workload

from . import BlurOptions


class Blur(Workload):
    parts = (Part("network", path="network"),)
    step = "network"

    def __init__(self, options: BlurOptions, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(options, device, dtype)
        torch.manual_seed(options.seed)
        network = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), nn.SiLU(), nn.Conv2d(16, 3, 3, padding=1)
        )
        network.to(device, dtype).eval().requires_grad_(False)
        self.pipeline = SimpleNamespace(network=network)
        self._noise, self._other_noise = torch.randn(2, 1, 3, 32, 32).to(device, dtype)

    def generate(self) -> torch.Tensor:
        return self._run(self._noise, self.options.steps)

    def generate_other(self) -> torch.Tensor:
        return self._run(self._other_noise, steps=1)

    def _run(self, image: torch.Tensor, steps: int) -> torch.Tensor:
        for _ in range(steps):
            # Looked up on every call: a backend may have replaced it.
            image = image - self.pipeline.network(image) / steps
        return image
