"""The factors of what LoRAs add, against float64."""

import pytest
import torch

from bench_backends.kernels import linear_8bit
from bench_backends.kernels.linear_8bit import FP8, Quantised, input_rotation, product_obstacle
from bench_backends.kernels.low_rank import Lora, LoraTable
from bench_backends.kernels.quantise import quantise_fp8, quantise_int8, reserve_fp8
from fused_checks import error

ROWS, WIDTH, OUTPUTS = 37, 144, 150


def loras_on(device, dtype, width=WIDTH):
    """They overlap, leave a gap, and reach past both ends, as for a part of a layer."""

    def lora(rank, first, outputs, scale, has_bias=False):
        down, up = (
            torch.randn(shape).to(device, dtype) for shape in [(rank, width), (outputs, rank)]
        )
        return Lora(down / 8, up, 4 * up[:, 0] if has_bias else None, scale, first)

    return [lora(3, -7, 40, 0.5), lora(33, 20, 50, torch.tensor(-2.0)), lora(1, 90, 99, 1.0, True)]


def added_by(loras, x):
    total = x.new_zeros(len(x), 7 + 2 * OUTPUTS)
    for down, up, bias, scale, first in loras:
        own = x @ down.double().T @ up.double().T + (0 if bias is None else bias)
        total[:, 7 + first : 7 + first + len(up)] += float(scale) * own
    return total[:, 7 : 7 + OUTPUTS]


def product(factors):
    return factors.left.double() @ factors.right.double().T


@pytest.mark.parametrize("concat_width", [0, 24])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-6), (torch.bfloat16, 0.01)])
def test_several_loras_and_the_scale_of_a_call(device, dtype, limit, concat_width):
    loras, factor = loras_on(device, dtype), torch.ones((), device=device)
    x = torch.full((ROWS + 1, WIDTH + 8), torch.nan).to(device, dtype)[:ROWS, :WIDTH].normal_()
    front, rest = x.tensor_split([concat_width], dim=1)
    table = LoraTable(loras, factor)
    factor.fill_(0.25)
    factors = table(rest, OUTPUTS, dtype, front if concat_width else None)
    assert error(product(factors), added_by(loras, x.double()) / 4) < limit


@pytest.mark.parametrize("width", [WIDTH, 256])
@pytest.mark.parametrize(("operands", "limit"), [(FP8, 0.06), (torch.int8, 0.02)])
def test_an_input_in_8_bits(device, operands, limit, width):
    loras, x = (
        loras_on(device, torch.bfloat16, width),
        torch.randn(ROWS, width).to(device).bfloat16(),
    )
    rotation = input_rotation(x.device, x.dtype, width)
    cast = quantise_fp8(x) if operands == FP8 else quantise_int8(x, rotation)
    factors = LoraTable(loras, torch.ones((), device=device))(cast, OUTPUTS, x.dtype)
    assert error(product(factors), added_by(loras, x.double())) < limit


def test_a_sum_that_is_split(device):
    loras, x = loras_on(device, torch.float32, 8300), torch.randn(ROWS, 8300, device=device)
    front, rest = x.tensor_split([100], dim=1)
    factors = LoraTable(loras, torch.ones((), device=device))(rest, OUTPUTS, x.dtype, front)
    assert factors.left.shape[1] > 64
    assert error(product(factors), added_by(loras, x.double())) < 2e-6


def test_the_bound_for_a_cast_to_fp8_leaves_room_for_a_lora(device):
    loras, x = loras_on(device, torch.float32), torch.randn(ROWS, WIDTH, device=device)
    factors = LoraTable(loras, torch.tensor(1e3, device=device))(x, OUTPUTS, x.dtype)
    zero = torch.zeros((), device=device)
    room = reserve_fp8(quantise_fp8(x), zero, zero, OUTPUTS, None, factors.row_peaks())
    peaks = product(factors).abs().amax(1, keepdim=True) / room.scales
    assert 448 / 64 < peaks.min() <= peaks.max() <= 448


def test_a_lora_of_another_width_is_refused(device):
    table = LoraTable(loras_on(device, torch.float32), torch.ones((), device=device))
    with pytest.raises(ValueError, match="a LoRA has shape"):
        table(torch.ones(2, WIDTH + 1, device=device), OUTPUTS, torch.float32)


def test_a_trial_product_finds_a_card_that_fails_or_errs(device, monkeypatch):
    trial = lambda: product_obstacle.__wrapped__(torch.device(device), torch.int8, torch.bfloat16)  # noqa: E731
    assert trial() is None
    right = linear_8bit.scaled_linear
    monkeypatch.setattr(linear_8bit, "scaled_linear", lambda *args: 1.1 * right(*args))
    assert "is 0.1 off on" in trial()
    monkeypatch.setattr(
        linear_8bit, "scaled_linear", lambda x, *_: right(Quantised(x[0].T, x[1]), *_)
    )
    assert "a product in torch.int8 fails on" in trial()
