"""The causal convolution and what follows it, against float64."""

import pytest
import torch
from torch.nn import functional

from bench_backends.kernels import causal_conv
from bench_backends.kernels.causal_conv import HOPPER_OUTPUTS, CausalConv, empty_video


def assert_right(device, dtype, channels, sizes, known, has_residual):
    (inputs, outputs), (batch, frames, *area) = channels, sizes

    def video(width, length):
        return torch.randn(batch, length, *area, width).to(device, dtype).movedim(-1, 1)

    room, past = 2 if known or frames > 1 else 0, video(inputs, known) if known else None
    x, residual = video(inputs, room + frames), video(outputs, frames) if has_residual else None
    x[:, :, :room] = torch.nan
    weight = (torch.randn(outputs, 3, 3, 3, inputs) / inputs**0.5).to(x).movedim(-1, 1)
    bias, gain = torch.randn(2, outputs).to(x)
    whole = torch.cat([past, x[:, :, room:]], dim=2) if known else x[:, :, room:]
    padded = functional.pad(whole.double(), (1, 1, 1, 1, 2 - known, 0))
    total = functional.conv3d(padded, weight.double(), bias.double())
    total += residual if has_residual else 0
    activated = functional.silu(functional.normalize(total) * outputs**0.5 * gain.view(-1, 1, 1, 1))

    def assert_near(got, expected):
        errors = (got - expected).norm(dim=1) / expected.square().sum(1).mean().sqrt()
        assert errors.max() < 5 * torch.finfo(dtype).eps

    conv = CausalConv(x, past, weight, bias, residual)
    assert_near(conv.total(), total)
    for needs_total in (False, True) if outputs > 3 else ():
        longer = empty_video(x, outputs, frames + 2).zero_()
        got = conv.activate(gain, longer[:, :, 1:-1], needs_total)
        assert_near(longer[:, :, 1:-1], activated)
        assert not longer[:, :, :: frames + 1].any()
        assert_near(got, total) if needs_total else None


@pytest.mark.parametrize(("frames", "known"), [(1, 0), (2, 0), (1, 1), (3, 2)])
def test_by_the_library(device, frames, known):
    assert_right(device, torch.half, (8, 16), (2, frames, 2, 3), known, has_residual=frames > 1)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("outputs", HOPPER_OUTPUTS)
@pytest.mark.parametrize(
    ("dtype", "inputs", "sizes", "known"),
    [
        (torch.bfloat16, 32, (1, 1, 1, 1), 0),
        (torch.bfloat16, 96, (3, 1, 9, 65), 1),
        (torch.bfloat16, 96, (2, 2, 17, 64), 0),
        (torch.bfloat16, 192, (2, 4, 61, 200), 2),
        (torch.bfloat16, 96, (1, 3, 200, 330), 2),  # several tiles for each program
        (torch.float16, 96, (1, 4, 30, 130), 1),
    ],
)
def test_on_hopper(monkeypatch, outputs, dtype, inputs, sizes, known):
    assert not causal_conv.conv_obstacle(torch.device("cuda", 0), dtype, outputs)
    monkeypatch.delattr(CausalConv, "_by_library")
    assert_right("cuda", dtype, (inputs, outputs), sizes, known, has_residual=sizes[1] > 1)
