"""The attention kernels on their own, against float64, and as stages."""

import math
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import bench_backends as bb
from bench_backends.kernels import attention, wide_attention
from bench_backends.kernels.attention import (
    BASE_TWO,
    FAST_ATTENTION,
    FP8_ATTENTION,
    HEAD_DIMS,
    INT8_ATTENTION,
)
from bench_backends.kernels.key_mask import gathered, kept_keys, padding_of
from bench_backends.kernels.linear_8bit import FP8
from bench_backends.kernels.quantise_heads import quantise_heads
from bench_backends.kernels.sparsity import KEY_BLOCK
from bench_backends.toolkit.attention import in_place_of_torchs, torch_attention

on_hopper = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]
OPERANDS = {INT8_ATTENTION: torch.int8, FP8_ATTENTION: FP8}
ROW_LIMITS = {FAST_ATTENTION: 0.012, INT8_ATTENTION: 0.04, FP8_ATTENTION: 0.2}


def random(*shape):
    return torch.randn(shape, device="cuda").bfloat16()


def exact(query, key, value, scale):
    return (query.double() @ key.double().mT * scale).softmax(-1) @ value.double()


def worst_row(got, expected):
    """So that one wrong row among thousands fails."""
    return ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


def dequantised(query, key, dtype, scale):
    """What the kernel is given, for a scale of `BASE_TWO`."""
    queries, keys, *_ = quantise_heads(query, key, key, dtype, scale)
    key_scales = keys.scales.repeat_interleave(KEY_BLOCK[dtype], dim=2)[..., : key.shape[2], None]
    return queries.values.double() * queries.scales[..., None], keys.values.double() * key_scales


class Kernel:
    def __init__(self, kernel, head_dim, scale):
        self.kernel, self.head_dim, self.scale = kernel, head_dim, scale or head_dim**-0.5

    def inputs(self, batch, heads, queries, keys):
        """With logits whose deviation is 1."""
        query = random(batch, heads, queries, self.head_dim) * (self.head_dim**-0.5 / self.scale)
        return query, *random(2, batch, heads, keys, self.head_dim)

    def __call__(self, *inputs):
        return self.kernel.operator(*inputs, self.scale)

    def assert_right(self, *inputs, got=None):
        got = self(*inputs) if got is None else got
        assert worst_row(got, exact(*inputs, self.scale)) < ROW_LIMITS[self.kernel]

    def assert_right_after_rounding(self, query, key, value):
        """For inputs that 8 bits cannot hold, which the kernel must still treat rightly."""
        if self.kernel not in OPERANDS:
            return self.assert_right(query, key, value)
        expected = exact(
            *dequantised(query, key, OPERANDS[self.kernel], self.scale), value, BASE_TWO
        )
        limit = 0.012 if self.kernel is INT8_ATTENTION else 0.12
        assert worst_row(self(query, key, value), expected) < limit
        return None


VARIANTS = {f"{k.name}-{d}": (k, d, None) for k in ROW_LIMITS for d in HEAD_DIMS}
VARIANTS["base-two"] = (FAST_ATTENTION, 128, BASE_TWO)


@pytest.mark.parametrize("wrong", [None, (0, 0, 1), (1, 4, 2), (1, 2, 2)])
def test_a_mask_over_pairs_is_padding_only_if_every_pair_agrees(device, wrong):
    counts = torch.tensor([[1, 1, 0, 1, 0], [0, 1, 1, 1, 1]], device=device).bool()
    mask = counts[:, None] & counts[:, :, None]
    if wrong:
        mask[wrong] = False
    assert padding_of(mask) is None if wrong else torch.equal(padding_of(mask), counts)


def test_grouped_queries_are_cast_as_any_others(device):
    query, key = torch.randn(2, 6, 70, 64, device=device), torch.randn(2, 2, 9, 64, device=device)
    query, key, repeated = query.half(), key.half(), key.half().repeat_interleave(3, dim=1)
    queries, keys = quantise_heads(query, key, key, torch.int8, 0.1)
    expected = quantise_heads(query, repeated, repeated, torch.int8, 0.1)
    assert all(map(torch.equal, queries, expected[0]))
    assert all(map(torch.equal, keys, (each[:, ::3] for each in expected[1])))


class TestKernels:
    pytestmark = on_hopper

    @pytest.fixture(params=VARIANTS)
    def kernel(self, request):
        return Kernel(*VARIANTS[request.param])

    def test_it_passes_its_check(self, kernel):
        device = torch.device("cuda", 0)
        assert not attention.attention_obstacle(
            kernel.kernel, device, kernel.head_dim, kernel.scale
        )

    @pytest.mark.parametrize(
        "sizes",
        [(1, 1, 1, 1), (2, 3, 63, 129), (1, 2, 257, 77), (3, 1, 128, 512), (2, 24, 1100, 1283)],
    )
    def test_lengths_and_batches(self, kernel, sizes):
        kernel.assert_right(*kernel.inputs(*sizes))

    @pytest.mark.parametrize("gain", [1, 200])
    def test_a_mask_over_the_keys(self, kernel, gain):
        """Each sample has another number of blocks, and what is masked out must not be read."""
        query, key, value = kernel.inputs(6, 30, 200, 900)
        mask = (
            torch.arange(900, device="cuda")
            < torch.tensor([[900], [1], [256], [900], [513], [0]]).cuda()
        )
        mask[3, 30:700] = mask[4, ::3] = False
        query[:, ::4] *= gain  # for a second pass
        spoilt = (x.where(mask[:, None, :, None], torch.nan) for x in (key, value))
        got = kernel.kernel(query, *spoilt, kernel.scale, mask)
        for n, kept in enumerate(mask[:5]):
            alone = kernel(query[n, None], key[n, None][:, :, kept], value[n, None][:, :, kept])
            assert torch.equal(got[n, None], alone)
        assert not got[5].any()

    def test_a_count_of_the_first_keys(self, kernel):
        query, key, value = kernel.inputs(3, 4, 200, 640)
        counts = torch.tensor([640, 1, 300], dtype=torch.int32, device="cuda")
        got = kernel.kernel(query, key, value, kernel.scale, counts)
        for n, count in enumerate(counts.tolist()):
            alone = kernel(query[n, None], key[n, None, :, :count], value[n, None, :, :count])
            assert torch.equal(got[n, None], alone)

    @pytest.mark.parametrize("has_mask", [False, True])
    def test_grouped_queries(self, kernel, has_mask):
        query, key, value = kernel.inputs(2, 12, 300, 700)
        shared = [each[:, :3] for each in (key, value)]
        mask = torch.rand(2, 700, device="cuda") < 0.7 if has_mask else None
        repeated = (each.repeat_interleave(4, dim=1) for each in shared)
        expected = kernel.kernel(query, *repeated, kernel.scale, mask)
        assert torch.equal(kernel.kernel(query, *shared, kernel.scale, mask), expected)

    def test_a_mask_over_pairs(self, kernel):
        query, key, value = inputs = kernel.inputs(2, 3, 300, 300)
        counts = torch.rand(2, 300, device="cuda") < 0.7
        mask = counts[:, None] & counts[:, :, None]
        expected = kernel.kernel(*inputs, kernel.scale, counts) * counts[:, None, :, None]
        assert torch.equal(kernel.kernel(*inputs, kernel.scale, mask), expected)
        mask = torch.ones_like(mask).tril()
        expected = torch_attention(query, key, value, mask[:, None], scale=kernel.scale)
        assert torch.equal(kernel.kernel(*inputs, kernel.scale, mask), expected)

    def test_views_among_values_that_must_not_be_read(self, kernel):
        size = kernel.head_dim
        whole = random(200, 2, 3, 4, size + 8)
        whole[150:], whole[..., size:] = torch.nan, torch.nan
        query, key, value = whole[:150, ..., :size].permute(2, 1, 3, 0, 4)
        key *= size**-0.5 / kernel.scale
        kernel.assert_right(query, key, value)
        kernel.assert_right(query, key[:1].expand(2, -1, -1, -1), value.mT.contiguous().mT)
        kernel.assert_right(random(2, 4, 9, size + 1)[..., 1:], key, value)

    @pytest.mark.parametrize("peak", [1, 300, 699])
    @pytest.mark.parametrize("logit", [60, 80, 1000, -1000, 1e12])
    def test_large_logits_in_some_rows(self, kernel, peak, logit):
        """More tiles than a GPU has programs, of which some need the second pass."""
        query, key, value = kernel.inputs(2, 40, 400, 700)
        query[..., 0], key[..., 0] = -math.copysign(0.5, logit) / kernel.scale, 0
        query[:, ::3, 70:300:7, 0], key[:, :, peak, 0] = (
            math.copysign(1, logit) / kernel.scale,
            logit,
        )
        kernel.assert_right_after_rounding(query, key, value)
        peaked = kernel(query, key, value)[:, ::3, 70:300:7]
        assert worst_row(peaked, value[:, ::3, peak, None].double()) < 0.05

    def test_rows_that_are_all_very_negative(self, kernel):
        query, key, value = kernel.inputs(1, 2, 300, 300)
        query[..., 0], key[..., 0] = 0.25 / kernel.scale, -4096
        kernel.assert_right(query, key, value)

    def test_outlier_channels_and_huge_values(self, kernel):
        query, key, value = kernel.inputs(1, 2, 500, 500)
        query[..., 5] *= 30
        key[..., 5] *= 10
        value[..., 7] *= 100
        for gain in (1, 2.0**80):
            expected = exact(query, key, value * gain, kernel.scale)
            error = (kernel(query, key, value * gain) - expected).norm() / expected.norm()
            assert error < ROW_LIMITS[kernel.kernel]

    def test_many_small_weights_beside_a_large_one(self, kernel):
        query, key, value = kernel.inputs(1, 1, 64, 40000)
        query[..., 0], key[..., 0] = 0.25 / kernel.scale, 0
        key[:, :, -1, 0], value[:, :, :-1] = 44, value[:, :, :-1] + 1
        value[:, :, 512:1024] = 0
        kernel.assert_right_after_rounding(query, key, value)

    @pytest.mark.parametrize("which", [0, 1, 2])
    @pytest.mark.parametrize("token", [0, 271])
    def test_a_nan_reaches_the_output(self, kernel, which, token):
        inputs = kernel.inputs(1, 2, 300, 300)
        inputs[which][0, 1, token, 5] = torch.nan
        got = kernel(*inputs)[0]
        assert got[0].isfinite().all()
        assert got[1, token, 5].isnan()

    def test_in_a_cuda_graph(self, kernel):
        inputs, graph = kernel.inputs(1, 2, 300, 300), torch.cuda.CUDAGraph()
        kernel(*inputs)
        with torch.cuda.graph(graph):
            got = kernel(*inputs)
        for gain in (100, 1):
            for slot, fresh in zip(inputs, kernel.inputs(1, 2, 300, 300), strict=True):
                slot.copy_(fresh)
            inputs[0].mul_(gain)
            graph.replay()
            assert torch.equal(got, kernel(*inputs))
        kernel.assert_right(*inputs, got=got)


def test_int8_logits_stand_an_outlier_channel_and_an_offset(device):
    query, key = torch.randn(2, 2, 300, 2, 64, device=device).half().transpose(2, 3)
    query[..., 3] *= 30
    key[..., 3] /= 30
    key[..., 9] += 100
    expected = (query.double() @ key.double().mT / 8).softmax(-1)
    query, key = dequantised(query, key, torch.int8, 1 / 8)
    assert ((query @ key.mT * BASE_TWO).softmax(-1) - expected).norm() < 0.04 * expected.norm()


def test_values_are_transposed_in_the_order_of_a_thread(device):
    value = torch.randint(1, 8, (1, 2, 300, 64), device=device).half()
    values, scales = quantise_heads(value, value, value, FP8, 1)[2]
    assert scales.tolist() == [[[7 / 448] * 2] * 2]
    by_key = (values.float() / 64).view(2, 2, 64, 16, 4, 2, 2).permute(0, 1, 3, 5, 4, 6, 2)
    assert torch.equal(by_key.reshape(1, 2, 512, 64), functional.pad(value, (0, 0, 0, 212)))


def test_masked_keys_are_quantised_as_if_they_were_not_there(device):
    key, mask = (
        torch.randn(2, 2, 4200, 64, device=device).half(),
        torch.rand(2, 4200).to(device) < 0.1,
    )
    kept = kept_keys(mask)
    spoilt = key.where(mask[:, None, :, None], torch.nan)
    for n, count in enumerate(mask.sum(1).tolist()):
        alone = key[n, None][:, :, mask[n]]
        assert kept.counts[n] == count
        assert torch.equal(
            gathered(spoilt, kept)[n], functional.pad(alone[0], (0, 0, 0, 4200 - count))
        )
        for dtype, which in (torch.int8, 1), (FP8, 2):
            masked = quantise_heads(key[:, :, :1], spoilt, spoilt, dtype, 1, kept)[which]
            plain = quantise_heads(alone[:, :, :1], alone, alone, dtype, 1)[which]
            for got, expected in zip(masked, plain, strict=True):
                assert torch.equal(got[n, :, : expected.shape[2]].float(), expected[0].float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_one_wide_head(device, monkeypatch, dtype):
    monkeypatch.setattr(wide_attention, "_MOST_LOGITS", 4 * 5000)
    key, value = torch.randn(2, 2, 1, 5000, 384).to(device, dtype)
    query = torch.randn(2, 1, 6, 384).to(device, dtype) * key.new_tensor([[0], [1], [9]] * 2)
    expected = exact(query, key, value, 384**-0.5)
    got = wide_attention.wide_attention(query, key, value)
    assert worst_row(got, expected) < 2 * torch.finfo(dtype).eps


class Attends(nn.Linear):
    def __init__(self):
        super().__init__(128, 128)

    def forward(self, x):
        x = super().forward(x)
        short = functional.scaled_dot_product_attention(x, x[:, :, :9], x[:, :, :9])
        causal = functional.scaled_dot_product_attention(query=x, key=x, value=x, is_causal=True)
        mask = (torch.arange(x.shape[2], device=x.device) % 5 > 0)[None, None, None]
        masked = functional.scaled_dot_product_attention(x, x, x, mask)
        return functional.scaled_dot_product_attention(x, x, x, scale=0.3) + short + causal + masked


class TestStages:
    pytestmark = on_hopper

    @pytest.mark.parametrize("compiler", ["eager", "inductor", "aoti"])
    @pytest.mark.parametrize("kernel", ROW_LIMITS, ids=lambda kernel: kernel.name)
    def test_it_takes_only_the_calls_that_it_can(self, kernel, compiler):
        model, x = Attends().to("cuda", torch.bfloat16).eval(), random(1, 16, 4096, 128)
        expected, options = model(x), {"fullgraph": True} if compiler == "inductor" else {}
        bb.optimize(model, f"{kernel.name}+{compiler}", example=x, **options)(x)
        with torch.profiler.profile() as profile:
            assert worst_row(model(x), expected.double()) < 2 * ROW_LIMITS[kernel]
        counts = {event.key: event.count for event in profile.key_averages()}
        assert counts["_fp8_attention" if kernel is FP8_ATTENTION else "_attention"] == 2
        assert functional.scaled_dot_product_attention is torch_attention

    def test_a_model_of_which_it_takes_nothing_is_refused(self):
        for example in (random(1, 1, 64, 128).half(), None):
            with pytest.raises(bb.Unsupported, match="takes none of this model's attention"):
                bb.optimize(Attends().cuda().half(), "fast-attention", example=example)

    def test_a_wrong_kernel_or_a_changed_gluon_is_found_out(self, monkeypatch):
        check = partial(attention.attention_obstacle.__wrapped__, device=torch.device("cuda", 0))
        wrong = replace(FP8_ATTENTION, operator=lambda query, *_: query)
        assert "off torch's result" in check(wrong, head_dim=64)
        monkeypatch.setitem(sys.modules, "bench_backends.kernels.hopper.attention", None)
        assert "does not work with this Triton" in check(FAST_ATTENTION, head_dim=64)


def test_each_thread_gets_its_own_attention_and_torchs_comes_back():
    x = torch.randn(1, 1, 3, 8)
    expected = functional.scaled_dot_product_attention(x, x, x)
    attend = torch.compile(
        lambda: functional.scaled_dot_product_attention(x, x, x), backend="eager", fullgraph=True
    )
    first, second = (in_place_of_torchs(f) for f in (lambda q, *_: q, lambda q, *_: -q))
    with ThreadPoolExecutor(1) as other:
        first.__enter__()
        assert torch.equal(attend(), x)
        assert torch.equal(other.submit(attend).result(), expected)
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert torch.equal(other.submit(attend).result(), -x)
        assert torch.equal(attend(), expected)
        other.submit(second.__exit__, None, None, None).result()
    assert functional.scaled_dot_product_attention is torch_attention


def test_it_is_refused_on_a_cpu():
    with pytest.raises(bb.Unsupported, match="does not run on cpu"):
        bb.optimize(Attends(), "fast-attention")
