"""The Hopper matmul and each of its epilogues, against float64."""

import functools

import pytest
import torch
from diffusers.models.embeddings import apply_rotary_emb
from torch import nn
from torch.nn import functional

from bench_backends.kernels import linear
from bench_backends.kernels.architectures import Thresholds
from bench_backends.kernels.head_norm import rotary_table
from bench_backends.kernels.linear_8bit import FP8, largest_row_norm, quantise_rows

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]
OPERANDS = [torch.bfloat16, FP8, torch.int8]
SIZES = [(1, 16, 16), (129, 272, 400), (77, 3072, 15360), (4001, 2320, 1536)]


@pytest.fixture(params=[0, 32, 160])
def problem(request):
    """With a low-rank term of that rank."""
    return functools.partial(_problem, request.param)


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(linear, "thresholds_for", lambda device: Thresholds(0, 0))
    monkeypatch.delattr(linear, "_by_library")
    monkeypatch.delattr(torch, "_addmm_activation")


def random(*shape):
    return torch.randn(shape, device="cuda").bfloat16()


def _problem(rank, operands, rows, columns, depth, bias=True, dtype=torch.bfloat16):
    """An input among values that must not be read, with outlier channels and rows."""
    x = torch.full((rows + 1, depth + 16), torch.nan, device="cuda").bfloat16()[:rows, :depth]
    x.normal_()[:, 3] *= 30
    x[::5] *= 10
    matrices = [x, random(columns, depth) * depth**-0.5]
    exact = [each.double() for each in matrices]
    if operands.itemsize == 1:
        matrices = [quantise_rows(each, operands) for each in matrices]
        exact = [each.values.double() * each.scales for each in matrices]
    layer = linear.Layer(matrices[1], random(columns).to(dtype) if bias else None, dtype)
    product = exact[0] @ exact[1].T + (layer.bias if bias else 0)
    if rank:
        left, right = (random(size, rank).to(dtype) / 2 for size in (rows, columns))
        layer = layer._replace(low_rank=linear.LowRank(left, right))
        product += left.double() @ right.double().T
    return matrices[0], layer, product


def assert_right(got, expected, limit=0.008):
    assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).max() < limit


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize(("bias", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
def test_int8_writes_only_its_own_part(problem, sizes, bias, dtype):
    x, layer, expected = problem(torch.int8, *sizes, bias, dtype)
    whole = torch.zeros(sizes[0] + 1, sizes[1] + 16, device="cuda", dtype=dtype)
    assert_right(linear.linear(x, layer, whole[:-1, 8:-8]), expected)
    whole[:-1, 8:-8] = 0
    assert not whole.any()


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("operands", [torch.bfloat16, torch.int8], ids=str)
def test_gelu(problem, operands, sizes):
    x, layer, expected = problem(operands, *sizes)
    assert_right(linear.linear_gelu(x, layer), functional.gelu(expected, approximate="tanh"))


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("front_width", [0, 48])
def test_gelu_and_the_cast_to_fp8(problem, sizes, front_width):
    (x, layer, expected), front = problem(FP8, *sizes), random(sizes[0], front_width)
    front[::3] *= 1000
    bounds = largest_row_norm(layer.weight), layer.bias.abs().max()
    values, scales = linear.linear_gelu_fp8(x, layer, bounds, front if front_width else None)
    got, activated = values.double() * scales, functional.gelu(expected, approximate="tanh")
    assert_right(got[:, front_width:], activated, 0.05)
    if front_width:
        assert_right(got[:, :front_width], front.double(), 0.06)


@pytest.mark.parametrize("sizes", [(1, 256, 16), (301, 768, 400), (4001, 2304, 1536)])
@pytest.mark.parametrize("operands", OPERANDS, ids=str)
@pytest.mark.parametrize("gate_half", [0, 1])
def test_swiglu(problem, operands, sizes, gate_half):
    x, layer, product = problem(operands, *sizes, bias=False)
    gate, value = product.chunk(2, dim=1)[:: 1 - 2 * gate_half]
    assert_right(linear.linear_swiglu(x, layer, gate_half), functional.silu(gate) * value)


@pytest.mark.parametrize(
    ("tokens", "batch", "heads"), [(1, 1, [2] * 3), (301, 3, [6, 2, 2, 6]), (1100, 2, [24] * 3)]
)
@pytest.mark.parametrize("operands", OPERANDS, ids=str)
def test_qk_norm_and_rotary_embedding(problem, operands, tokens, batch, heads):
    x, layer, product = problem(operands, tokens * batch, sum(heads) * 128, 400)
    norms = [nn.RMSNorm(128, eps=0.5, device="cuda", dtype=torch.bfloat16) for _ in range(2)]
    angles = torch.randn(tokens, 64, device="cuda").repeat_interleave(2, dim=1)
    rotary = angles.cos(), angles.sin()
    expected = product.view(tokens, batch, -1, 128).transpose(0, 1).split(heads, dim=2)
    for part, norm, factor in zip(expected, norms, (0.3, 1), strict=False):
        normed = functional.rms_norm(part, [128], norm.weight.normal_().double(), 0.5)
        part.copy_(apply_rotary_emb(normed, rotary, sequence_dim=1) * factor)

    out, widths = random(*product.shape), (128 * heads[0], 128 * heads[1])
    table = rotary_table(out.dtype, *rotary)
    linear.linear_qkv(x, layer, linear.QKNorms(*norms, table, 0.3, widths), out)
    assert_right(out.view(-1, 128), product.view(-1, 128))
