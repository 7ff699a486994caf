from types import SimpleNamespace

import torch
from torch import nn

from bench_backends import Part, Workload

WIDTH = 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Toy(Workload):
    """Three steps of four blocks."""

    parts = (Part("model", "model"),)
    step = "model"
    steps = 3
    shape = (8, WIDTH)

    def __init__(self, options, device, dtype):
        super().__init__(options, device, dtype)
        torch.manual_seed(options.seed)
        self.pipeline = SimpleNamespace(model=self.build().to(device, dtype).requires_grad_(False))
        self.pipeline.encoder = nn.Identity()
        self.inputs = torch.randn(2, *self.shape).to(device, dtype)

    def build(self):
        return nn.Sequential(*(Block() for _ in range(4)))

    def generate(self):
        return self.run(self.inputs[0])

    def generate_other(self):
        return self.run(self.inputs[1])

    def run(self, x):
        x = self.pipeline.encoder(x)
        for _ in range(self.steps):
            x = self.pipeline.model(x) / 2
        return x


class Linear(Toy):
    is_pipeline = False
    steps = 1
    shape = (32, 32)  # a larger matrix multiplies the tilings that an exhaustive search tries

    def build(self):
        return nn.Linear(32, 32)


class Zero(Linear):
    def build(self):
        layer = super().build()
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
        return layer
