"""Each kernel in plain Triton against PyTorch in float64."""

import copy
import threading

import pytest
import torch
import triton
from diffusers.models.embeddings import apply_rotary_emb
from torch import nn
from torch.nn import functional

from bench_backends.kernels.channel_norm import channel_norm_silu
from bench_backends.kernels.gate import gated
from bench_backends.kernels.group_norm import group_norm_silu
from bench_backends.kernels.grouped_linear import GroupedLinear
from bench_backends.kernels.head_norm import RotaryInHalves, qk_norm_rope_, rotary_table
from bench_backends.kernels.image_sum import with_bias
from bench_backends.kernels.int8_linear import scaled_int8_linear
from bench_backends.kernels.launching import compile_kernels_of
from bench_backends.kernels.linear_8bit import FP8, quantise_rows, rotated, rotation_on
from bench_backends.kernels.quantise import quantise_fp8, quantise_int8, reserve_fp8
from bench_backends.kernels.residual_norm import residual_norm

# A unit in the last place, not half of one: the interpreter truncates to bfloat16.
LIMITS = {torch.float32: 2e-6, torch.float16: 2**-10, torch.bfloat16: 2**-7}
each_dtype = pytest.mark.parametrize("dtype", LIMITS, ids=str)


@pytest.fixture(params=["dense", "row gaps", "column gaps"])
def matrix(request, device):
    """Draws matrices with NaN in their gaps, so that a stray read shows."""

    def draw(rows, width, dtype):
        whole = torch.full((rows, 2 * width + 3), torch.nan, dtype=dtype, device=device)
        view = {
            "dense": whole[:, :width].contiguous(),
            "row gaps": whole[:, 3 : 3 + width],
            "column gaps": whole[:, 1 : 2 * width : 2],
        }[request.param]
        return view.copy_(torch.randn(rows, width) + 0.5)

    return draw


def drawn(layer, device, dtype):
    for parameter in layer.parameters():
        parameter.normal_(1, 0.5)
    return layer.to(device, dtype)


def exact(layer):
    return copy.deepcopy(layer).double()


def assert_near(got, expected, limit):
    assert got.shape == expected.shape
    assert (got.double() - expected).abs().max() <= limit * expected.abs().max()


def assert_quantises(got, expected):
    peaks = expected.abs().amax(dim=1, keepdim=True)
    torch.testing.assert_close(got.scales.double() * 448, peaks, rtol=1e-4, atol=0)
    error = got.values.double() * got.scales - expected
    # Half of the last of three mantissa bits, or one step among the subnormal numbers.
    assert (error.abs() <= expected.abs() / 15.9 + got.scales * 2**-7).all()


@each_dtype
@pytest.mark.parametrize(("tokens", "batch", "width"), [(1, 1, 7), (15, 3, 88), (2, 2, 3072)])
def test_gated_residual_and_modulated_norm(device, matrix, dtype, tokens, batch, width):
    x, update = (matrix(tokens * batch, width, dtype) for _ in range(2))
    given = {name: matrix(batch, width, dtype) for name in ("gate", "scale", "shift")}
    norm = drawn(nn.LayerNorm(width, eps=0.01), device, dtype)
    gate, scale, shift = (each.double().repeat(tokens, 1) for each in given.values())
    total = x.double() + gate * update.double()
    expected = exact(norm)(total) * (1 + scale) + shift

    got_total, got = residual_norm(x, norm, update=update, **given)
    assert got.dtype == got_total.dtype == dtype
    assert_near(got_total, total, LIMITS[dtype])
    assert_near(got, expected, LIMITS[dtype])
    assert_quantises(residual_norm(x, norm, update=update, fp8=True, **given)[1], expected)


@each_dtype
def test_rms_norms_before_and_after_the_sum_with_modulation_for_each_token(device, matrix, dtype):
    x, update, gate, scale = (matrix(6, 88, dtype) for _ in range(4))
    norm, update_norm = (drawn(nn.RMSNorm(88, eps=e), device, torch.float32) for e in (0.01, 0.5))
    total = x.double() + gate * exact(update_norm)(update.double())
    given = {"update": update, "update_norm": update_norm, "gate": gate}
    assert_near(residual_norm(x, None, **given)[0], total, LIMITS[dtype])
    got = residual_norm(x, norm, scale=scale, **given)[1]
    assert_near(got, exact(norm)(total) * (1 + scale.double()), LIMITS[dtype])


def test_modulation_whose_rows_lie_beyond_32_bits(device):
    # FLUX's do from a batch of about 2000. Pages that are never touched cost no memory.
    shift = torch.empty_strided((3, 8), (2**30 + 8, 1), dtype=torch.half, device=device).normal_()
    x, norm = torch.randn_like(shift), nn.LayerNorm(8, elementwise_affine=False)
    assert_near(residual_norm(x, norm, shift=shift)[1], norm(x.double()) + shift, LIMITS[x.dtype])


def test_norm_alone_and_after_a_plain_sum(matrix):
    x, update = (matrix(5, 33, torch.float32) for _ in range(2))
    norm = nn.LayerNorm(33, elementwise_affine=False)
    total, got = residual_norm(x, norm)
    assert total is x
    assert_near(got, norm(x.double()), 2e-6)
    assert_near(residual_norm(x, norm, update=update)[1], norm(x.double() + update), 2e-6)


@pytest.mark.parametrize(("width", "skip_width"), [(5, 12), (1408, 1408)])
def test_norm_of_a_sum_beside_a_skip(device, matrix, width, skip_width):
    x, update, skip = (matrix(3, each, torch.float32) for each in (width, width, skip_width))
    norm = drawn(nn.LayerNorm(width + skip_width), device, torch.float32)
    expected = exact(norm)(torch.cat([x.double() + update, skip], dim=1))
    assert_near(residual_norm(x, norm, update=update, skip=skip)[1], expected, 2e-6)


def grouped_linear(layers):
    return GroupedLinear([each.weight for each in layers], [each.bias for each in layers])


@each_dtype
@pytest.mark.parametrize(("batch", "inputs", "widths"), [(3, 7, (10, 5, 15)), (1, 3072, (12, 6))])
def test_grouped_linear_follows_its_layers(device, matrix, dtype, batch, inputs, widths):
    layers = [drawn(nn.Linear(inputs, width), device, dtype) for width in widths]
    layers[1].weight.data = matrix(widths[1], inputs, dtype)
    grouped, x = grouped_linear(layers), matrix(batch, inputs, dtype)
    layers[0].weight.mul_(2)
    for layer, got in zip(layers, grouped(x), strict=True):
        assert_near(got, exact(layer)(x.double()), LIMITS[dtype])


@each_dtype
@pytest.mark.parametrize(("batch", "inputs", "widths"), [(3, 7, (10, 5, 15)), (1, 3072, (12, 6))])
def test_grouped_linear_in_int8_is_off_by_its_rounding(
    device, matrix, dtype, batch, inputs, widths
):
    layers = [drawn(nn.Linear(inputs, width), device, dtype) for width in widths]
    layers[1].weight.data = matrix(widths[1], inputs, dtype) * 30
    layers[1].weight[0] = 0
    x = matrix(batch, inputs, dtype)
    values, scales = zip(*(quantise_rows(each.weight, torch.int8) for each in layers), strict=True)
    grouped = GroupedLinear(values, [each.bias for each in layers], torch.cat(scales))
    for layer, got in zip(layers, grouped(x), strict=True):
        expected = exact(layer)(x.double())
        assert 1e-4 < (got - expected).norm() / expected.norm() < 0.02


@pytest.mark.filterwarnings("ignore:invalid value")
def test_float16_total_stops_at_the_largest_value_but_keeps_nan(device):
    x = torch.tensor([[6e4, -6e4, 1], [torch.nan, 1, 1]], dtype=torch.half, device=device)
    total, normed = residual_norm(x, nn.LayerNorm(3, elementwise_affine=False), update=x)
    assert total[0].tolist() == [65504, -65504, 2]
    assert normed[0].isfinite().all()
    assert total[1, 0].isnan()


@each_dtype
@pytest.mark.parametrize("kind", [nn.RMSNorm, nn.LayerNorm])
@pytest.mark.parametrize(
    ("tokens", "batch", "heads", "size"), [(1, 1, 1, 2), (7, 3, 3, 88), (2, 1, 24, 128)]
)
def test_head_norm_and_rotation(device, matrix, dtype, kind, tokens, batch, heads, size):
    x = matrix(tokens * batch, heads * size, dtype).unflatten(0, (tokens, batch))
    norm = drawn(kind(size, eps=0.01), device, dtype)
    rotary = [matrix(tokens, size // 2, torch.float32).repeat_interleave(2, 1) for _ in range(2)]
    normed = exact(norm)(x.double().unflatten(2, (heads, size)))
    turned = apply_rotary_emb(normed.transpose(0, 1), rotary, sequence_dim=1).transpose(0, 1)

    unturned = x.clone()
    qk_norm_rope_(unturned.flatten(0, 1), norm)
    assert_near(unturned, normed.flatten(2), LIMITS[dtype])
    qk_norm_rope_(x.flatten(0, 1), norm, rotary=rotary_table(dtype, *rotary), factor=0.3)
    assert_near(x, 0.3 * turned.flatten(2), LIMITS[dtype])


@pytest.mark.parametrize("kind", [nn.RMSNorm, nn.LayerNorm])
def test_second_head_norm_takes_the_second_half(device, matrix, kind):
    x = matrix(6, 2 * 11 * 88, torch.float32).unflatten(0, (3, 2))
    norms = [drawn(kind(88, eps=eps), device, torch.float32) for eps in (0.01, 0.5)]
    halves = x.double().unflatten(2, (2, 11, 88)).unbind(2)
    expected = [exact(norm)(half).flatten(2) for norm, half in zip(norms, halves, strict=True)]
    qk_norm_rope_(x.flatten(0, 1), *norms, factor=0.3)
    assert_near(x, torch.cat([0.3 * expected[0], expected[1]], dim=2), 2e-6)


def test_norm_across_heads_with_complex_angles(device, matrix):
    x, norm = matrix(10, 3 * 24, torch.float32), drawn(nn.RMSNorm(72, 0.01), device, torch.float32)
    angles = torch.randn(5, 12, dtype=torch.complex64, device=device)
    pairs = torch.view_as_complex(exact(norm)(x.double()).reshape(5, 2, 3, 12, 2).contiguous())
    qk_norm_rope_(x, norm, rotary=rotary_table(x.dtype, angles))
    assert_near(x, torch.view_as_real(pairs * angles[:, None, None]).reshape(10, 72), 2e-6)


@each_dtype
@pytest.mark.parametrize(
    ("turned", "size", "heads", "is_across_heads"),
    [(96, 128, 3, False), (128, 128, 2, True), (4, 12, 3, True), (2, 2, 1, False)],
)
def test_rotation_in_halves(device, matrix, dtype, turned, size, heads, is_across_heads):
    x = matrix(6, heads * size, dtype)
    norm = drawn(nn.RMSNorm(size * (heads if is_across_heads else 1), 0.01), device, dtype)
    angles = torch.randn(3, 1, heads if is_across_heads else 1, size // 2, device=device)
    angles[..., turned // 2 :] = 0
    normed = exact(norm)(x.double().unflatten(1, (-1, len(norm.weight))))
    first, second, rest = normed.reshape(3, 2, heads, size).tensor_split([turned // 2, turned], 3)
    cos, sin = (f(angles[..., : turned // 2]) for f in (torch.cos, torch.sin))
    expected = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=3)
    table = rotary_table(dtype, torch.exp(1j * angles).flatten(1))
    qk_norm_rope_(x, norm, rotary=RotaryInHalves(table, turned, size))
    assert_near(x, expected.reshape(6, -1), LIMITS[dtype])


def test_rotation_without_a_norm(device, matrix):
    x, angles = matrix(5, 3 * 24, torch.float32), torch.randn(5, 12, dtype=torch.cfloat).to(device)
    pairs = torch.view_as_complex(x.double().reshape(5, 3, 12, 2).contiguous())
    qk_norm_rope_(x, None, rotary=rotary_table(x.dtype, angles), factor=0.5)
    assert_near(x, torch.view_as_real(pairs * angles[:, None] / 2).reshape(5, 72), 2e-6)


@each_dtype
@pytest.mark.parametrize("logits", [3, 72])
def test_gate(matrix, dtype, logits):
    x, gate = matrix(70, 72, dtype), matrix(70, logits, dtype)
    expected = 2 * x.double() * gate.double().sigmoid().repeat_interleave(72 // logits, dim=1)
    assert_near(gated(x, gate, 2.0), expected, LIMITS[dtype])


def test_modulation_by_index_and_a_second_update(device, matrix):
    x, first, second = (matrix(5, 24, torch.float32) for _ in range(3))
    gate, scale = (matrix(3, 24, torch.float32) for _ in range(2))
    norm, indices = nn.RMSNorm(24, 0.01).to(device), torch.tensor([2, 0, 2, 3, -1], device=device)
    total, normed = residual_norm(
        x, norm, update=first, second_update=second, gate=gate, scale=scale, indices=indices
    )
    expected = (x[:3] + gate[indices[:3]] * (first + second)[:3]).double()
    assert_near(total[:3], expected, 2e-6)
    assert_near(normed[:3], exact(norm)(expected) * (1 + scale[indices[:3]]), 2e-6)
    assert normed[3:].isnan().all()  # there are no such rows


@each_dtype
def test_channel_norm_writes_only_its_frames(device, dtype):
    x, (weight, bias) = torch.randn(2, 24, 2, 5, 7), torch.randn(2, 24)
    x, weight, bias = (each.to(device, dtype) for each in (x, weight, bias))
    whole = x.new_zeros(2, 3, 5, 7, 24).movedim(-1, 1)
    channel_norm_silu(x, weight, bias, whole[:, :, 1:])
    normed = functional.normalize(x.double().movedim(1, -1) + bias, dim=-1) * 24**0.5 * weight
    assert_near(whole[:, :, 1:], functional.silu(normed).movedim(-1, 1), LIMITS[dtype])
    assert not whole[:, :, 0].any()


def test_head_norm_leaves_its_neighbours_alone(device):
    qkv = torch.randn(6, 2, 3 * 18, device=device)
    changed = qkv.clone()
    qk_norm_rope_(changed[:5, :, 18:36].flatten(0, 1), nn.RMSNorm(6, eps=1e-6, device=device))
    is_own = torch.zeros_like(qkv, dtype=torch.bool)
    is_own[:5, :, 18:36] = True
    assert torch.equal(changed != qkv, is_own)


@each_dtype
@pytest.mark.parametrize(
    ("rows", "front_width", "width"), [(1, 9, 5), (37, 48, 200), (2, 3072, 12288)]
)
def test_quantising(matrix, dtype, rows, front_width, width):
    x, front = matrix(rows, width, dtype), matrix(rows, front_width, dtype)
    front[::2] *= 4  # either part may hold a row's peak
    activated = functional.gelu(x.double(), approximate="tanh")
    assert_quantises(quantise_fp8(x), x.double())
    assert_quantises(quantise_rows(x, FP8), x.double())
    assert_quantises(
        quantise_fp8(x, gelu=True, concat_input=front), torch.cat([front, activated], dim=1)
    )


@pytest.mark.parametrize(
    ("rows", "front_width", "width"), [(1, 0, 16), (37, 32, 128), (13, 0, 3072), (7, 3072, 12288)]
)
def test_rotated_int8_is_the_nearest_integer(device, matrix, rows, front_width, width):
    dtype = torch.bfloat16
    x, front = matrix(rows, width, dtype), matrix(rows, front_width, dtype)
    front[::2] *= 4
    rotation = rotation_on(x.device, dtype, front_width + width)
    expected = rotated(torch.cat([front, x], dim=1).double(), rotation.double())
    values, scales = quantise_int8(x, rotation, front if front_width else None)
    assert values.abs().amax(dim=1).tolist() == [127] * rows
    assert (values - expected / scales).abs().max() < 0.501


def test_room_in_fp8_is_for_the_bound_or_the_front(device, matrix):
    x, front = quantise_rows(matrix(5, 48, torch.half), FP8), matrix(5, 16, torch.half)
    front[::2] *= 100
    gain, shift = torch.tensor([2.0, 3.0], device=device)
    bounds = 2 * (x.values.double() * x.scales).norm(dim=1, keepdim=True) + 3
    torch.testing.assert_close(reserve_fp8(x, gain, shift, 32, None).scales * 448, bounds.float())
    values, scales = reserve_fp8(x, gain, shift, 32, front)
    peaks = torch.maximum(bounds, front.abs().amax(dim=1, keepdim=True))
    torch.testing.assert_close(scales * 448, peaks.float())
    assert values.shape == (5, 48)
    assert ((values[:, :16].float() * scales - front) / front).abs().median() < 0.04


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_int8_does_not_hide_a_value_that_is_not_finite(device, bad):
    x = torch.ones(3, 384, device=device, dtype=torch.bfloat16)
    x[1, 200] = bad
    scales = quantise_int8(x, rotation_on(x.device, x.dtype, 384)).scales
    assert scales.isfinite().flatten().tolist() == [True, False, True]


def test_a_row_of_zeros_stays_zero_in_8_bits(device):
    zeros = torch.zeros(2, 16, device=device)
    rotation = rotation_on(zeros.device, zeros.dtype, 16)
    in_fp8 = [quantise_fp8(zeros), quantise_rows(zeros, FP8)]
    for values, scales in [*in_fp8, quantise_int8(zeros, rotation)]:
        assert torch.equal(values.float() * scales, zeros)


@pytest.mark.slow
@each_dtype
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("groups", "shape"), [(3, (1, 6, 1, 3)), (5, (2, 135, 17, 19))])
def test_group_norm_and_silu(device, dtype, layout, groups, shape):
    x = torch.randn(shape) + torch.randn(*shape[:2], 1, 1) + 3
    x = x.to(device, dtype, memory_format=layout)
    norm = drawn(nn.GroupNorm(groups, shape[1], eps=0.01), device, dtype)
    got = group_norm_silu(x, norm)
    assert got.is_contiguous(memory_format=torch.channels_last)
    assert_near(got, functional.silu(exact(norm)(x.double())), LIMITS[dtype])
    bias = torch.randn(shape[1]).to(device, dtype)
    expected = functional.silu(exact(norm)(x.double() + bias[:, None, None]))
    assert_near(group_norm_silu(x, norm, bias), expected, LIMITS[dtype])


@each_dtype
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("shape", [(1, 3, 1, 5), (2, 135, 7, 9)])
def test_bias_and_residual(device, dtype, layout, shape):
    x, residual = (torch.randn(shape).to(device, dtype, memory_format=layout) for _ in range(2))
    bias = torch.randn(2 * shape[1]).to(device, dtype)[::2]
    expected = x.double() + bias[:, None, None]
    assert_near(with_bias(x.clone(), bias), expected, LIMITS[dtype])
    assert_near(with_bias(x, bias, residual), expected + residual, LIMITS[dtype])


@pytest.mark.parametrize("has_bias", [True, False])
def test_the_scales_of_an_int8_product(device, has_bias):
    x, weight = (quantise_rows(torch.randn(rows, 32).to(device), torch.int8) for rows in (19, 272))
    bias, whole = torch.randn(272).to(device) if has_bias else None, torch.zeros(20, 280).to(device)
    expected = (x.values.double() * x.scales) @ (weight.values.double() * weight.scales).T
    scaled_int8_linear(x, weight, bias, whole[:19, 4:-4])
    assert_near(whole[:19, 4:-4], expected + (bias if has_bias else 0), LIMITS[torch.float32])
    whole[:19, 4:-4] = 0
    assert not whole.any()


@pytest.mark.gpu
def test_first_call_compiles_in_other_threads_and_launches_once(monkeypatch):
    threads, make_backend = [], triton.compiler.compiler.make_backend

    def noted(target):
        threads.append(threading.current_thread())
        return make_backend(target)

    monkeypatch.setattr(triton.compiler.compiler, "make_backend", noted)
    x = torch.randn(3, 1, 2 * 46, device="cuda")  # a size that no other test compiles
    norm = drawn(nn.RMSNorm(46, eps=0.01), "cuda", torch.float32)
    expected = exact(norm)(x.double().unflatten(2, (2, 46))).flatten(2)
    compile_kernels_of(lambda: qk_norm_rope_(x[:, 0], norm))
    qk_norm_rope_(x[:, 0], norm)
    assert_near(x, expected, 2e-6)
    assert threads[0] is not threading.main_thread()


def test_inputs_that_a_kernel_would_overrun_are_refused(device):
    x, norm = torch.randn(4, 8, device=device), nn.LayerNorm(8, device=device)
    with pytest.raises(ValueError, match=r"update has shape \[2, 8\], expected \[4, 8\]"):
        residual_norm(x, norm, update=x[:2])
    with pytest.raises(ValueError, match="shift has shape"):
        residual_norm(x, norm, shift=x[:1], scale=x[:2])
    with pytest.raises(ValueError, match="gate has shape"):
        residual_norm(x, norm, update=x, gate=x[:1], scale=x[:2], indices=x[:, 0].long())
    with pytest.raises(ValueError, match="3 positions for 4 rows"):
        qk_norm_rope_(x, norm, rotary=x[:3])
    with pytest.raises(ValueError, match="concat_input has shape"):
        quantise_fp8(x, concat_input=x[:3])
    with pytest.raises(ValueError, match="skip has shape"):
        residual_norm(x[:, :4], norm, skip=x[:3, :4])
    with pytest.raises(ValueError, match="residual has shape"):
        with_bias(x[..., None, None], x[0], x[:3, :, None, None])
    with pytest.raises(ValueError, match="x has shape"):
        grouped_linear([nn.Linear(9, 2, device=device)])(x)
