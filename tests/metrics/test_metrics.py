"""Each metric against its definition."""

import itertools
import math

import pytest
import torch

from bench_backends.metrics import dinov2
from bench_backends.metrics.pixels import psnr, ssim
from bench_backends.metrics.sound import snr


def test_psnr_of_a_known_offset_and_of_equal_pictures():
    pictures = torch.rand(2, 3, 8, 8)
    assert (psnr(pictures + 0.01, pictures), psnr(pictures, pictures)) == pytest.approx((40, 100))


def test_ssim_follows_its_definition():
    a, b = torch.rand(2, 1, 3, 12, 13, dtype=torch.float64)
    b = (a + b) / 2
    taps = torch.tensor([math.exp(-((n - 5) ** 2) / 4.5) for n in range(11)], dtype=a.dtype)
    window, values = taps.outer(taps) / taps.sum() ** 2, []
    for channel, top, left in itertools.product(range(3), range(2), range(3)):
        x, y = (each[0, channel, top : top + 11, left : left + 11] for each in (a, b))
        mx, my = (window * x).sum(), (window * y).sum()
        spread = (window * ((x - mx) ** 2 + (y - my) ** 2)).sum()
        covariance = (window * (x - mx) * (y - my)).sum()
        light = (2 * mx * my + 1e-4) / (mx**2 + my**2 + 1e-4)
        values.append(light * (2 * covariance + 9e-4) / (spread + 9e-4))
    assert ssim(a, b) == pytest.approx(torch.stack(values).mean().item())
    assert ssim(a[..., :4, :4], a[..., :4, :4]) == pytest.approx(1)


@pytest.mark.slow
def test_dinov2_minds_another_shape_more_than_another_brightness():
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, 64)] * 2, indexing="ij")
    disc, cross = (
        0.2 + 0.2 * shape.expand(1, 3, 64, 64)
        for shape in (x.hypot(y) < 0.5, torch.minimum(x.abs(), y.abs()) < 0.15)
    )
    assert psnr(disc + 0.2, disc) < psnr(cross, disc)
    assert dinov2.distance(disc, disc) < 1e-5 < dinov2.distance(disc + 0.2, disc)
    assert dinov2.distance(disc + 0.2, disc) < dinov2.distance(cross, disc)


def test_snr_of_a_known_gain_and_of_another_phase():
    clip = torch.randn(2, 5000)
    assert (snr(1.1 * clip, clip), snr(-clip, clip)) == pytest.approx((20, 100), abs=1e-3)
    assert snr(torch.randn(2, 5000), clip) < 5
