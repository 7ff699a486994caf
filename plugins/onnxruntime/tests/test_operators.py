"""Each operator that the plugin translates or rewrites gives what torch gives."""

import pytest
import torch
from torch.nn.functional import (
    conv3d,
    conv_transpose2d,
    group_norm,
    interpolate,
    max_pool1d,
    normalize,
    pixel_shuffle,
    rms_norm,
    scaled_dot_product_attention,
)


def attend(x, mask):
    return scaled_dot_product_attention(x, x, x, mask)


HEADS = torch.arange(8.0).view(1, 1, 2, 4) / 8
SECOND_SEES_NOTHING = torch.tensor([[True, True], [False, False]])


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda x: x.squeeze(0).squeeze(-1) + x.sum().squeeze(0), [torch.ones(3, 1)]),
        (lambda x: x * torch.rsqrt(x.pow(2).mean() + 1e-8), [torch.full([4], 1e-5)]),
        (lambda x: ((x > 2).max(), (x > 0).max(1).values), [torch.eye(2)]),
        (lambda x: x.amax(1), [torch.eye(2).half()]),
        (lambda x: (x[:0] * 2, *[x + 1] * 2, x), [torch.eye(2)]),
        (lambda x: (torch.cat([x.half(), x]), torch.stack([x, x.half()])), [torch.eye(2)]),
        (lambda x: (x.amax(1), (-x).amin(1)), [SECOND_SEES_NOTHING.log()]),
        (lambda x, w: conv3d(x, w, padding=1), [HEADS[None], torch.ones(3, 1, 3, 3, 3)]),
        (attend, [HEADS, SECOND_SEES_NOTHING]),
        (attend, [HEADS, SECOND_SEES_NOTHING.float().log()]),
    ],
    ids=[
        "squeeze",
        "epsilon",
        "booleans",
        "half",
        "odd outputs",
        "cat",
        "infinity",
        "no bias",
        "bool mask",
        "float mask",
    ],
)
def test_it_computes_what_torch_does(function, inputs, device, optimized):
    inputs = [each.to(device) for each in inputs]
    torch.testing.assert_close(optimized(function, *inputs)(*inputs), function(*inputs))


@pytest.fixture(params=["float32", "float16", "bfloat16", "float64"])
def randn(request, device):
    if (device, request.param) in (("cpu", "bfloat16"), ("cuda", "float64")):
        pytest.skip("the provider has few kernels for it")
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=device, dtype=getattr(torch, request.param))


def assert_as_in_float64(optimized, function, *inputs):
    """Which kernel torch takes for 16 bits, and so its answer at the edges, depends on the card."""
    got, dtype = optimized(function, *inputs)(*inputs), inputs[0].dtype
    wide = [each.double() if each.is_floating_point() else each for each in inputs]
    within = {torch.float64: 1e-7, torch.float32: 1e-4}.get(dtype, 4 * torch.finfo(dtype).eps)
    expected = [each.to(dtype) for each in function(*wide)]
    torch.testing.assert_close(list(got), expected, atol=within, rtol=within, equal_nan=True)


def test_norms(randn, optimized):
    def norms(x, weight, other):
        return (
            group_norm(x, 2, weight, weight),
            group_norm(x / 64, 4, eps=1e-3),
            rms_norm(x * 512, [8], weight, 1e-6),
            rms_norm(x, [4, 8], eps=0.5),
            rms_norm(x, [8], other, 1e-6),
        )

    x = randn(2, 8, 4, 8) + 3
    assert_as_in_float64(optimized, norms, x, randn(8), randn(8).float())
    small = x / 4096
    by_default = optimized(lambda x: rms_norm(x, [8]), small)
    torch.testing.assert_close(by_default(small), rms_norm(small, [8]))


@pytest.mark.parametrize("width", [6, 64, 512])
def test_attention(randn, width, optimized):
    def kinds(q, k, large, spoilt, mask):
        return (
            scaled_dot_product_attention(q, k, k),
            scaled_dot_product_attention(q, k, k, scale=1 / 64),
            scaled_dot_product_attention(q, k, k, scale=0.0),
            scaled_dot_product_attention(q, k, k, scale=-1 / 64),
            scaled_dot_product_attention(q, k, k, is_causal=True),
            scaled_dot_product_attention(q, k[:1], k[:1]),
            scaled_dot_product_attention(q, k[:, :2], k[:, :2], enable_gqa=True),
            scaled_dot_product_attention(large, large, k),
            scaled_dot_product_attention(q, spoilt, k),
            scaled_dot_product_attention(q, spoilt, k, mask),
        )

    q, k = randn(2, 4, 3, width), randn(2, 4, 5, width)
    spoilt, mask = k.clone(), torch.ones(3, 5, dtype=torch.bool, device=q.device)
    spoilt[0, 0, 0, 0] = torch.nan
    assert_as_in_float64(optimized, kinds, q, k, torch.full_like(k, 256), spoilt, mask)


@pytest.mark.gpu
def test_operators_that_have_no_kernel_for_bfloat16(optimized):
    def results(x, weight):
        resized = interpolate(x, scale_factor=2.0), pixel_shuffle(x, 2), conv_transpose2d(x, weight)
        return *resized, torch.einsum("nchw->nhwc", x), x.amax(1), normalize(x), x.reciprocal()

    inputs = torch.randn(2, 4, 3, 3), torch.randn(4, 2, 1, 1)
    assert_as_in_float64(optimized, results, *(each.to("cuda", torch.bfloat16) for each in inputs))


def test_extremes_keep_nan_and_large_integers_divide_exactly(device, optimized):
    def results(x, n):
        extremes = x.max(), x.amin(1), *x.max(1), x.argmin(), n.max()
        in_a_branch = torch.cond(n[0] > 0, lambda x: x.amax(1), lambda x: x.amin(1), [x])
        return (
            in_a_branch,
            *extremes,
            *(torch.div(n, 7, rounding_mode=each) for each in ("floor", "trunc")),
        )

    inputs = torch.tensor([[1, torch.nan, 3, 0], [4, 2, 0, 1]]), torch.tensor([2**40 + 1, -(2**60)])
    inputs = [each.to(device) for each in inputs]
    got = optimized(results, *inputs)(*inputs)
    torch.testing.assert_close(got, results(*inputs), rtol=0, atol=0, equal_nan=True)


def test_pooling_keeps_nan_and_infinity(optimized):
    x = torch.tensor([[1, torch.nan, -torch.inf, -torch.inf, -torch.inf, 2]])
    got = optimized(lambda x: max_pool1d(x, 2), x)(x)
    torch.testing.assert_close(got, max_pool1d(x, 2), equal_nan=True)
