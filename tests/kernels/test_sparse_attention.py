"""Sparse attention against a plain float64 version of its method.

On a CPU, float64 also takes the place of the Hopper kernel that computes the chosen blocks.
"""

import math

import pytest
import torch
from torch.nn import functional

from bench_backends.kernels import attention, sparse_attention
from bench_backends.kernels.attention import BASE_TWO, FAST_ATTENTION, FP8_ATTENTION, INT8_ATTENTION
from bench_backends.kernels.key_mask import kept_keys
from bench_backends.kernels.sparse_attention import Plan, attend_sparsely
from bench_backends.kernels.sparsity import KEY_BLOCK, tile_rows

LIMITS = {FAST_ATTENTION: 0.012, INT8_ATTENTION: 0.04, FP8_ATTENTION: 0.2}
on_hopper = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]
CASES = [pytest.param(("cpu", FAST_ATTENTION, 64, 0.125), id="cpu")] + [
    pytest.param(
        ("cuda", kernel, size, scale), id=f"{kernel.name}-{size}-{scale:.2f}", marks=on_hopper[0]
    )
    for kernel, size, scale in [
        *((kernel, size, size**-0.5) for kernel in LIMITS for size in (64, 128)),
        (FAST_ATTENTION, 128, BASE_TWO),
    ]
]


def worst_row(got, expected):
    return ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


def means(x, size):
    return torch.stack([each.mean(-2) for each in x.double().split(size, dim=-2)], dim=-2)


class Method:
    def __init__(self, device, kernel, head_dim, scale):
        self.device, self.kernel, self.head_dim, self.scale = device, kernel, head_dim, scale
        self.rows, self.block = tile_rows(kernel.operands, head_dim), KEY_BLOCK[kernel.operands]
        self.dtype = torch.bfloat16 if device == "cuda" else torch.half

    def inputs(self, batch, heads, tokens):
        """Neighbours are alike, so the means matter. The keys have a large common part."""
        drawn = torch.randn(3, batch, tokens, heads, self.head_dim)
        drawn += torch.randn_like(drawn[:, :, ::100]).repeat_interleave(100, 2)[:, :, :tokens]
        drawn[0] *= self.head_dim**-0.5 / self.scale / 2
        drawn[1] += torch.randn(heads, self.head_dim)
        return [*drawn.to(self.device, self.dtype).transpose(2, 3)]

    def __call__(self, inputs, plan, mask=None):
        """The output, and which blocks each tile took."""
        choose, tables = sparse_attention._choose, []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                sparse_attention, "_choose", lambda *x: tables.extend(choose(*x)) or tables
            )
            if self.device == "cuda":
                return attention.attend(
                    self.kernel.operands, inputs, self.scale, mask, plan
                ), tables[0]
            out = torch.empty_like(inputs[0])

            def attend(sparsity):
                assert torch.equal(sparsity.chosen.counts.long(), tables[0].sum(3))
                taken = torch.arange(tables[0].shape[3]) < sparsity.chosen.counts[..., None]
                assert torch.equal(sparsity.chosen.tokens[taken].long(), tables[0].nonzero()[:, 3])
                for n, sample in enumerate(self.samples(inputs, mask)):
                    logits = self.exact_logits(*sample[:2], tables[0][n])
                    out[n] = logits.softmax(-1) @ sample[2]
                    sparsity.log_sums[n] = logits.logsumexp(-1) / math.log(2)

            kept = None if mask is None else kept_keys(mask)
            attend_sparsely((*inputs, out), self.scale, kept, self.kernel.operands, plan, attend)
            return out, tables[0]

    def samples(self, inputs, mask):
        for n, (query, key, value) in enumerate(zip(*inputs, strict=True)):
            kept = slice(None) if mask is None else mask[n]
            yield query.double(), key[:, kept].double(), value[:, kept].double()

    def exact_logits(self, query, key, is_chosen):
        by_token = is_chosen.repeat_interleave(self.rows, 1).repeat_interleave(self.block, 2)
        logits = query @ key.mT * self.scale
        return logits.where(by_token[:, : query.shape[1], : key.shape[1]], -math.inf)

    def assert_right(self, inputs, density, text=0, mask=None):
        plan = Plan(density, text_tokens=lambda _: text)
        got, tables = self(inputs, plan, mask)
        skipped = 0
        for n, (query, key, value) in enumerate(self.samples(inputs, mask)):
            places = torch.arange(query.shape[1], device=self.device)
            blocks = (places if mask is None else places[mask[n]]).split(self.block)
            is_chosen, wanted = tables[n, :, :, : len(blocks)], math.ceil(density * tables.shape[3])
            assert not tables[n, :, :, len(blocks) :].any()
            self.assert_best(
                is_chosen, query, key, blocks, -(-wanted * len(blocks) // tables.shape[3]), text
            )

            sizes = query.new_tensor([*map(len, blocks)])
            pooled = query @ means(key, self.block).mT * self.scale + sizes.log()
            pooled[is_chosen.repeat_interleave(self.rows, 1)[:, : len(places)]] = -math.inf
            weights = torch.cat([self.exact_logits(query, key, is_chosen), pooled], 2).softmax(2)
            expected = weights @ torch.cat([value, means(value, self.block)], 1)
            assert worst_row(got[n], expected) < LIMITS[self.kernel]
            skipped += (~is_chosen).sum() * 4 * self.rows * self.block * self.head_dim
        assert plan.skipped_flops == skipped
        return got, tables

    def assert_best(self, is_chosen, query, key, blocks, count, text):
        tokens, spans = query.shape[1], [(int(each[0]), int(each[-1])) for each in blocks]

        def is_forced(start, first, last):
            is_near = last >= start - 64 and first < start + self.rows + 64
            ends = ((first, last), (start, start + self.rows - 1)) if text else ()
            return is_near or any(a < text or b >= tokens - text for a, b in ends)

        starts = range(0, tokens, self.rows)
        forced = torch.tensor([[is_forced(n, *span) for span in spans] for n in starts]).to(
            self.device
        )
        assert (is_chosen >= forced).all()
        assert (is_chosen.sum(2) == forced.sum(1).clamp(min=count)).all()
        scores = means(query, self.rows) @ means(key, self.block).mT * self.scale
        worst_taken = scores.where(is_chosen > forced, math.inf).amin(2)
        best_left = scores.where(~is_chosen, -math.inf).amax(2)
        assert (worst_taken > best_left - 0.02 * scores.abs().amax(2)).all()


@pytest.fixture(params=CASES)
def method(request):
    if request.param[0] == "cuda":
        request.getfixturevalue("hopper")
    torch.manual_seed(0)
    return Method(*request.param)


def test_odd_lengths_and_batches(method):
    sizes = [(2, 1, 1100)] if method.device == "cpu" else [(1, 1, 1), (3, 5, 2049), (1, 2, 17001)]
    for each in sizes:
        method.assert_right(method.inputs(*each), density=0.6 if each[2] < 2000 else 0.3)


def test_the_text_is_exact_and_masked_keys_are_not_read(method):
    tokens = 1500 if method.device == "cpu" else 5000
    query, key, value = method.inputs(2, 1, tokens)
    mask = torch.ones(2, tokens, dtype=torch.bool, device=method.device)
    mask[0, 9:140] = mask[1, -300:] = False
    spoilt = [x.where(mask[:, None, :, None], torch.nan) for x in (key, value)]
    _, tables = method.assert_right([query, *spoilt], 0.2, text=140, mask=mask)
    assert not tables[0, 0, 4, :-2].all()


def test_under_autocast(method):
    inputs = method.inputs(1, 1, 700)
    with torch.autocast(method.device, torch.bfloat16):
        got, _ = method(inputs, Plan(0.7))
    assert torch.equal(got, method(inputs, Plan(0.7))[0])


def test_planted_blocks_are_found(method):
    """Each tile has nearly all its weight in one block, wherever that is."""
    tokens = 1536 if method.device == "cpu" else 12288
    query, key, value = (x / 4 for x in method.inputs(1, 1, tokens))
    targets = torch.randint(tokens // method.block, (tokens // method.rows,))
    codes = functional.normalize(torch.randn(tokens // method.block, method.head_dim), dim=1)
    key += 6 * codes.repeat_interleave(method.block, 0).to(key)
    query += 4 / method.scale * codes[targets].repeat_interleave(method.rows, 0).to(query)
    got, tables = method([query, key, value], Plan(0.35 if method.device == "cpu" else 0.1))
    assert tables[0, 0, range(len(targets)), targets].all()
    dense = (query.double() @ key.double().mT * method.scale).softmax(-1) @ value.double()
    assert worst_row(got, dense) < LIMITS[method.kernel]


@pytest.mark.parametrize("logit", [90, -90, 1000])
def test_large_logits(method, logit):
    """In some rows, for a key that is found. The bfloat16 kernel then needs its second pass."""
    tokens, heads = (900, 1) if method.device == "cpu" else (3000, 12)
    query, key, value = method.inputs(1, heads, tokens)
    query[..., 0], key[..., 0] = 0, 0
    query[:, :, 200:700, 0], key[:, :, 777, 0] = math.copysign(1, logit) / method.scale, logit
    got, _ = method([query, key, value], Plan(0.7 if method.device == "cpu" else 0.45))
    assert got.isfinite().all()
    if logit == 1000:
        assert worst_row(got[:, :, 200:700], value[:, :, 777, None].double()) < 0.05
    if method.kernel is FAST_ATTENTION:
        method.assert_right([query, key, value], 0.45)


class TestOnHopper:
    pytestmark = on_hopper

    @pytest.mark.parametrize("kernel", LIMITS, ids=lambda kernel: kernel.name)
    def test_at_density_one_it_equals_dense_attention(self, kernel):
        inputs = Method("cuda", kernel, 128, 0.1).inputs(2, 3, 2500)
        got = attention.attend(kernel.operands, inputs, 0.1, plan=Plan(1))
        assert torch.equal(got, kernel(*inputs, 0.1))

    @pytest.mark.parametrize("head_dim", [64, 128])
    @pytest.mark.parametrize("kernel", LIMITS, ids=lambda kernel: kernel.name)
    def test_it_passes_its_check(self, kernel, head_dim):
        device = torch.device("cuda", 0)
        assert not attention.attention_obstacle(kernel.made_sparse(), device, head_dim)
