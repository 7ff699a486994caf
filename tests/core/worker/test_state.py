"""Models whose calls leave something for later ones, as in a KV cache."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from bench_backends import Part, Workload, WorkloadOptions
from bench_backends.core.worker.accuracy import follow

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
        self.pipeline.model.kept.clear()
        for _ in range(STEPS):
            x = x.roll(1, 0) - 0.1 * self.pipeline.model(x, text, cache)
        return x


def in_an_object():
    return SimpleNamespace(kept=[])


def zeros():
    with torch.inference_mode():
        return SimpleNamespace(kept=[torch.zeros(WIDTH, dtype=torch.bfloat16)])


CASES = {
    "object": (FillsOnce, in_an_object),
    "slots and a cycle": (FillsOnce, slotted),
    "list": (FillsOnce, list),
    "model": (FillsOnce, lambda: None),
    "growing in the model": (Appends, lambda: None),
    "growing": (Appends, in_an_object),
    "in place": (AddsInPlace, zeros),
}


@pytest.mark.parametrize("case", CASES)
def test_state_does_not_widen_the_limit(baseline_of, case):
    with torch.inference_mode():
        workload = Loop(*CASES[case])
        baseline = baseline_of(workload)
        limits = baseline.limits(baseline.main, None)
        assert ("keeps state" in str(baseline.warnings)) == ("model" in case)
        for generation in (baseline.main, baseline.other):
            calls = generation.record.calls["model"]
            assert calls[-1].reference or "model" in case
            assert max(e.overall for call in calls for e in call.eager_errors.values()) < 0.005
        assert follow(baseline.main, limits).fault is None
        workload.pipeline.model.register_forward_hook(lambda _, __, output: 1.02 * output)
        assert "has error 0.02" in follow(baseline.main, limits).fault


@pytest.mark.parametrize("case", ["object", "slots and a cycle", "list"])
def test_filling_a_cache_counts_once_and_is_not_the_step(baseline_of, case):
    baseline = baseline_of(workload := Loop(*CASES[case]))
    record, fills = baseline.main.record, []
    assert record.total_flops() == TEXT_FLOPS + STEPS * STEP_FLOPS
    assert record.flops_of("model", record.timed_call("model")) == STEP_FLOPS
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


def test_repeated_calls_do_not_grow_a_cache(baseline_of):
    baseline = baseline_of(workload := Loop(*CASES["growing"]))
    sizes = []
    workload.pipeline.model.register_forward_pre_hook(lambda _, a: sizes.append(len(a[2].kept)))
    baseline.meter.time_targets(baseline.main, ["model"])
    assert (set(sizes[:-STEPS]), sizes[-STEPS:]) == ({0}, [*range(STEPS)])


@pytest.mark.slow
def test_qwen_images_kv_cache(build, baseline_of):
    baseline = baseline_of(build("qwen-image-2.1-tiny", torch.bfloat16))
    first, *later = baseline.main.record.calls["transformer"]
    assert baseline.warnings == []
    assert baseline.other.record.calls["transformer"][-1].reference
    assert first.flops > later[0].flops
    assert [call.can_be_skipped for call in (first, *later)] == [False, True, True, True]
