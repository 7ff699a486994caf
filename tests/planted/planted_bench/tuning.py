"""A painter that only sleeps, and stages that shorten its sleep and add noise, by known amounts."""

import math
import time
from types import SimpleNamespace

import torch
from PIL import Image
from torch import nn

from bench_backends import Backend, Part, Workload

STROKE_S = 0.09


class Brush(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()), requires_grad=False)
        self.seconds, self.noise = STROKE_S, 0.0
        self.is_confirming = False

    def forward(self, x):
        time.sleep(self.seconds)
        return x * self.weight + self.noise * (-1) ** torch.arange(x.shape[-1])


class Painter(Workload):
    """Its picture is off by the noise at every pixel, so the PSNR is -20 log10 of that."""

    parts = (Part("brush", "brush"),)
    step = "brush"

    def __init__(self, options, device, dtype):
        super().__init__(options, device, dtype)
        self.pipeline = SimpleNamespace(brush=Brush())
        self.pipeline.brush.is_confirming = options.seed > 0

    def generate(self):
        return self.generate_with_seed(self.options.seed)

    def generate_other(self):
        return self.generate_with_seed(self.options.seed + 1)

    def generate_with_seed(self, seed):
        canvas = torch.rand(16, 16, generator=torch.manual_seed(seed)) / 4 + 0.4
        return self.pipeline.brush(canvas)

    def image(self, output):
        return Image.fromarray((output * 255).round().byte().numpy())


class Hurries(Backend):
    needs_example = False

    def compile(self, target):
        brush, options = target.module, self.options
        brush.seconds /= options.gain
        factor = options.unseen_factor if brush.is_confirming else 1
        brush.noise = math.hypot(brush.noise, options.noise * factor)
        return lambda x: target.forward(x)


def largest_gap(pictures, originals):
    return (pictures - originals).abs().max()
