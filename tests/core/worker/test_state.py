"""Models whose calls leave something for later ones, as in a KV cache."""

import sys
from functools import partial
from types import SimpleNamespace

import diffusers
import pytest
import torch
from torch import nn
from torch.nn import functional

from bench_backends import BenchError, Part, Workload, WorkloadOptions
from bench_backends.core.worker.accuracy import follow
from support import says

WIDTH, TEXT, TOKENS, STEPS = 64, 96, 32, 5
TEXT_FLOPS, STEP_FLOPS = (2 * rows * WIDTH**2 for rows in (TEXT, TOKENS))


class Slotted:
    __slots__ = ("kept", "owner")


class FillsOnce(nn.Module):
    """Its text goes through weights, and no layer, so that every call runs as many layers."""

    def __init__(self):
        super().__init__()
        self.text, self.image = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.kept = []

    def forward(self, x, text, cache):
        kept = self.kept if cache is None else getattr(cache, "kept", cache)
        self.fill(kept, x, text)
        return self.image(x) + 0.1 * sum(kept)

    def fill(self, kept, x, text):
        if not kept:
            kept.append((text @ self.text.weight).mean(0) + x[0])


class Appends(FillsOnce):
    def fill(self, kept, x, text):
        kept.append(x[0].clone())


class AddsInPlace(FillsOnce):
    def fill(self, kept, x, text):
        kept[0].add_(x[0])


class WritesThroughAView(FillsOnce):
    def forward(self, x, text, cache):
        cache.buffer.index_copy_(0, torch.tensor([0]), x[:1] + cache.buffer[:1])
        return self.image(x) + 0.1 * cache.row


class SkipsALayer(FillsOnce):
    def fill(self, kept, x, text):
        if not kept:
            kept.append(self.text(text).mean(0) + x[0])


class Refills(SkipsALayer):
    """For each chunk of three steps, as a causal video model does."""

    def fill(self, kept, x, text):
        if len(kept) > 3:
            kept.clear()
        super().fill(kept, x, text)
        kept.append(0)


class Prefills(FillsOnce):
    """Only its first call is given the text."""

    def fill(self, kept, x, text):
        if text is not None:
            super().fill(kept, x, text)


class NeedsItsPrefill(Prefills):
    def forward(self, x, text, cache):
        return super().forward(x, text, cache) + 0 * self.kept[0]


class ReturnsItsCache(FillsOnce):
    def forward(self, x, text, cache):
        kept = list(cache)
        self.fill(kept, x, text)
        return self.image(x) + 0.1 * sum(kept), kept


class ReturnsAGrowingCache(ReturnsItsCache, Appends):
    pass


class SkipsByItsEmbedding(FillsOnce):
    """As TeaCache does, by what a layer makes of something other than the sample."""

    def forward(self, x, text, cache):
        embedding = self.text(text[0] + 0.01 * len(self.kept))
        if not self.kept or self.is_far(embedding, self.kept[0]):
            self.output = self.image(x)
        self.kept.append(embedding)
        return self.output.clone()

    def is_far(self, embedding, first):
        return (embedding - first).norm() > 0.5 * first.norm()


class SkipsWhatIsFar(SkipsByItsEmbedding):
    """A polynomial that was fitted to small distances can turn negative beyond them."""

    def is_far(self, embedding, first):
        return len(self.kept) == 3 and not super().is_far(embedding, first)


class CountsItsSteps(FillsOnce):
    """It knows that a generation has ended only by counting, as TeaCache does."""

    count = 0

    def forward(self, x, text, cache):
        self.count = (self.count + 1) % STEPS
        return self.image(x) * (1 + 0.05 * self.count)


def with_a_view():
    buffer = torch.zeros(2, WIDTH, dtype=torch.bfloat16)
    return SimpleNamespace(buffer=buffer, row=buffer[0])


def with_what_cannot_be_copied():
    return SimpleNamespace(kept=[], log=sys.__stdout__, mask=torch.eye(2).to_sparse())


def slotted():
    cache = Slotted()
    cache.kept, cache.owner = [], [cache]
    return cache


class Loop(Workload):
    parts = (Part("model", "model"),)
    step = "model"

    def __init__(self, model, new_cache):
        super().__init__(WorkloadOptions(), torch.device("cpu"), torch.bfloat16)
        self.pipeline = SimpleNamespace(model=model().to(self.dtype).requires_grad_(False))
        self._new_cache = new_cache

    def generate(self):
        return self.generate_with_seed(0)

    def generate_other(self):
        return self.generate_with_seed(-1)

    def generate_with_seed(self, seed):
        random, cache = torch.Generator().manual_seed(seed), self._new_cache()
        x, text = (torch.randn(n, WIDTH, generator=random).to(self.dtype) for n in (TOKENS, TEXT))
        model = self.pipeline.model
        model.kept.clear()
        for step in range(STEPS):
            output = model(x, None if step and isinstance(model, Prefills) else text, cache)
            if isinstance(model, ReturnsItsCache):
                output, cache = output
            x = x.roll(1, 0) - 0.1 * output
        return x


def in_an_object():
    return SimpleNamespace(kept=[])


def zeros():
    return SimpleNamespace(kept=[torch.zeros(WIDTH, dtype=torch.bfloat16)])


CASES = {
    "object": (FillsOnce, in_an_object),
    "slots and a cycle": (FillsOnce, slotted),
    "list": (FillsOnce, list),
    "model": (FillsOnce, lambda: None),
    "growing in the model": (Appends, lambda: None),
    "growing": (Appends, in_an_object),
    "in place": (AddsInPlace, zeros),
    "static": (WritesThroughAView, with_a_view),
    "a file and a sparse tensor": (FillsOnce, with_what_cannot_be_copied),
    "skips a layer": (SkipsALayer, in_an_object),
    "skips a layer, in the model": (SkipsALayer, lambda: None),
    "refilled in the model": (Refills, lambda: None),
    "prefilled in the model": (Prefills, lambda: None),
    "needed in the model": (NeedsItsPrefill, lambda: None),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_state_does_not_widen_the_limit(baseline_of, case, mode):
    with mode():
        workload = Loop(*CASES[case])
        baseline = baseline_of(workload)
        limits = baseline.limits(baseline.main, None)
        assert ("keeps state" in str(baseline.warnings)) == ("model" in case)
        assert len(baseline.warnings) <= 1
        for generation in (baseline.main, baseline.other):
            calls = generation.record.calls["model"]
            assert calls[-1].reference or "model" in case
            assert max(call.eager_error for call in calls) < 0.005
        assert follow(baseline.main, limits).fault is None
        factors = iter([1, *[1.02] * STEPS])
        workload.pipeline.model.register_forward_hook(lambda _, __, out: next(factors) * out)
        assert says(follow(baseline.main, limits).fault, "above the limit", "in call 2 of 5")


@pytest.mark.parametrize("model", [SkipsByItsEmbedding, SkipsWhatIsFar])
def test_a_cache_with_a_threshold_may_be_tipped(baseline_of, model):
    [warning] = baseline_of(Loop(model, list)).warnings
    assert says(warning, "step cache", "a further 0.25")


def test_state_that_no_generation_resets_is_refused(baseline_of):
    for _worker in range(2):
        torch.manual_seed(0)
        with pytest.raises(BenchError, match="reset that as each generation begins"):
            baseline_of(Loop(CountsItsSteps, list))


@pytest.mark.parametrize("case", ["object", "slots and a cycle", "list"])
def test_filling_a_cache_counts_once_and_is_not_the_step(baseline_of, case):
    baseline = baseline_of(workload := Loop(*CASES[case]))
    record, fills = baseline.main.record, []
    assert record.total_flops() == TEXT_FLOPS + STEPS * STEP_FLOPS
    assert record.timed_flops("model") == STEP_FLOPS
    workload.pipeline.model.register_forward_pre_hook(
        lambda _, args: fills.append(not getattr(args[2], "kept", args[2]))
    )
    assert baseline.meter.time_targets(baseline.main, ["model"]).figures.step
    assert sum(fills) == 1 < len(fills)


@pytest.mark.parametrize("case", ["model", "growing in the model"])
def test_state_in_the_model_gives_no_flop_count_rather_than_a_wrong_one(baseline_of, case):
    assert baseline_of(Loop(*CASES[case])).main.record.total_flops() is None


def test_noise_in_eager_is_not_taken_for_state(baseline_of):
    workload = Loop(*CASES["object"])
    workload.pipeline.model.register_forward_hook(
        lambda _, __, output: output * (1 + 0.01 * torch.randn_like(output))
    )
    assert baseline_of(workload).warnings == []


def test_growing_cache_is_timed_only_in_generations(baseline_of):
    baseline = baseline_of(workload := Loop(*CASES["growing"]))
    sizes = set()
    workload.pipeline.model.register_forward_pre_hook(lambda _, a: sizes.add(len(a[2].kept)))
    result = baseline.meter.measure(baseline.main, ["model"], baseline.requests, baseline.own_media)
    assert (result.figures.step.timer, sizes) == ("generation", {*range(STEPS)})


@pytest.mark.parametrize(
    ("model", "new_cache"),
    [(Appends, list), (ReturnsAGrowingCache, list), (Prefills, lambda: None)],
)
def test_with_no_usual_call_the_step_is_the_mean_of_all(baseline_of, model, new_cache):
    baseline = baseline_of(Loop(model, new_cache))
    result = baseline.meter.measure(baseline.main, ["model"], baseline.requests, baseline.own_media)
    in_generation = result.figures.targets["model"].in_generation
    assert result.figures.step.median_ms == pytest.approx(in_generation.median_ms / STEPS)


def test_the_call_that_returns_a_cache_is_not_the_step(baseline_of):
    baseline = baseline_of(Loop(ReturnsItsCache, list))
    record = baseline.main.record
    assert [call.index for call in record.timed_with("model")] == [*range(1, STEPS)]
    assert record.timed_flops("model") == STEP_FLOPS
    assert baseline.meter.time_targets(baseline.main, ["model"]).figures.step


def round_otherwise(model):
    def scaled(layer, x):
        return (functional.linear(1.3 * x.float(), layer.weight.float()) / 1.3 + layer.bias).to(
            x.dtype
        )

    for layer in model.transformer_blocks.modules():
        if isinstance(layer, nn.Linear):
            layer.forward = partial(scaled, layer)


@pytest.mark.slow
def test_a_cache_on_a_schedule_is_allowed_the_rounding_that_it_magnifies(build, baseline_of):
    workload = build("flux-tiny", torch.bfloat16, steps=10)
    model = workload.pipeline.transformer
    model.enable_cache(diffusers.TaylorSeerCacheConfig(6, 3, max_order=2))
    baseline = baseline_of(workload)
    limits = baseline.limits(baseline.main, None)
    calls = baseline.main.record.calls["transformer"]
    full, furthest = (limits.of("transformer", calls[index], "0").overall for index in (4, 9))
    assert 2 * full < furthest < 0.15
    assert "magnifies rounding" in str(baseline.warnings)
    round_otherwise(model)
    assert follow(baseline.main, limits).fault is None
    factors = iter([1, 1, 1, 1.05, *[1] * 6])
    model.register_forward_hook(lambda _, __, out: (next(factors) * out[0],))
    assert says(follow(baseline.main, limits).fault, "above the limit", "in call 4 of 10")


@pytest.mark.slow
def test_a_cache_that_magnifies_rounding_without_end_gets_the_step_caches_limit(build, baseline_of):
    workload = build("flux-tiny", torch.bfloat16, steps=16)
    workload.pipeline.transformer.enable_cache(diffusers.TaylorSeerCacheConfig(8, 4, max_order=3))
    baseline = baseline_of(workload)
    limits = baseline.limits(baseline.main, None)
    for call in baseline.main.record.calls["transformer"][1:]:
        assert 0.25 < limits.of("transformer", call, "0").overall < 0.3


@pytest.mark.slow
def test_qwen_images_kv_cache(build, baseline_of):
    baseline = baseline_of(build("qwen-image-2.1-tiny", torch.bfloat16))
    first, *later = baseline.main.record.calls["transformer"]
    assert baseline.warnings == []
    assert baseline.other.record.calls["transformer"][-1].reference
    assert first.flops > later[0].flops
    assert [call.leaves_state for call in (first, *later)] == [True, False, False, False]
