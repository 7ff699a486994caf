"""Measures on the pixels themselves. Pictures are `[frames, 3, height, width]`, from 0 to 1."""

import math
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional

_BEST_PSNR = 100.0
# Those of Wang, Bovik, Sheikh and Simoncelli (2004).
_WINDOW, _SIGMA, _C1, _C2 = 11, 1.5, 0.01**2, 0.03**2


def psnr(pictures: Tensor, originals: Tensor) -> float:
    error = fmean((a - b).square().mean().item() for a, b in zip(pictures, originals, strict=True))
    return min(-10 * math.log10(error), _BEST_PSNR) if error else _BEST_PSNR


def ssim(pictures: Tensor, originals: Tensor) -> float:
    """The mean over windows, channels and frames. A small picture gets a smaller window."""
    size = min(_WINDOW, *pictures.shape[2:])
    offsets = torch.arange(size, device=pictures.device, dtype=torch.float64) - (size - 1) / 2
    taps = (-(offsets**2) / (2 * _SIGMA**2)).softmax(0)

    def of_frame(a: Tensor, b: Tensor) -> float:
        moments = torch.cat([a, b, a * a, b * b, a * b])[:, None]
        moments = functional.conv2d(moments, taps.view(1, 1, -1, 1))
        a, b, aa, bb, ab = functional.conv2d(moments, taps.view(1, 1, 1, -1)).chunk(5)
        luminance = (2 * a * b + _C1) / (a * a + b * b + _C1)
        structure = (2 * (ab - a * b) + _C2) / (aa - a * a + bb - b * b + _C2)
        return (luminance * structure).mean().item()

    return fmean(of_frame(a.double(), b.double()) for a, b in zip(pictures, originals, strict=True))
