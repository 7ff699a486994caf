"""diffusers' step caches as stages."""

import copy
from dataclasses import fields
from types import SimpleNamespace

import diffusers
import pytest
import torch

import tiny_pipelines
from bench_backends import ConfigError, Unsupported, optimize
from bench_backends.backends.caches import CACHES
from bench_backends.core.models.evidence import LayerCounter
from bench_backends.core.models.torch_private import compiler_activity
from bench_backends.core.planning.stacks import Stack
from bench_backends.core.registry import Registry
from bench_backends.toolkit.blocks import repeated_blocks
from cache_checks import BOLD_OPTIONS, SMALL, Stop, draw, stop_midway
from support import doc_blocks

BOLD = {name.removeprefix("cache:"): options for name, options in BOLD_OPTIONS.items()}
MODELS = dict.fromkeys(BOLD, "flux-tiny") | {"seacache": "wan-tiny"}


def cached(build, name, compiler="eager", **options):
    workload = build(MODELS[name], **SMALL)
    optimize(workload.pipeline, f"cache:{name}+{compiler}", **BOLD[name], **options)
    return workload


@pytest.mark.parametrize("name", BOLD)
def test_it_skips_work_and_no_generation_depends_on_an_earlier_one(build, name):
    def layers_run(workload):
        return LayerCounter(workload.pipeline.transformer).count(lambda: draw(workload))

    workload = cached(build, name)
    first = draw(workload)
    assert 0 < layers_run(workload) < layers_run(build(MODELS[name], **SMALL))
    draw(workload, seed=1, num_inference_steps=5, height=64)
    with pytest.raises(Stop):
        draw(workload, seed=2, callback_on_step_end=stop_midway)
    assert torch.equal(draw(workload), first)


@pytest.mark.parametrize("name", ["magcache", "pyramid-attention"])
def test_it_follows_another_pipeline_that_shares_the_denoiser(build, name):
    expected, workload = draw(cached(build, name)), cached(build, name)
    draw(workload, seed=1, num_inference_steps=3)
    first = workload.pipeline
    workload.pipeline = type(first).from_pipe(first, scheduler=copy.deepcopy(first.scheduler))
    assert torch.equal(draw(workload), expected)


def test_the_manuals_cache_keeps_both_halves_of_guidance(build):
    [source], names = doc_blocks("docs/plugins.md", "py"), {}
    exec(source, names)
    workload = build("qwen-image-tiny", **SMALL | {"steps": 3})
    model, seen = workload.pipeline.transformer, []
    stage, target = names["EveryOtherStep"](None), SimpleNamespace(method="forward")
    stage.check(workload.pipeline, [])
    target.forward = model.forward
    model.forward = stage.compile(target)
    model.register_forward_hook(lambda *hooked: seen.append(hooked[-1][0].sum().item()))
    assert torch.equal(draw(workload), draw(workload))
    assert (seen[2:4], len(set(seen))) == (seen[:2], 4)


@pytest.mark.parametrize("steps", [3, 4])
def test_a_compiler_finds_the_blocks_whatever_state_a_cache_is_in(build, target_of, steps):
    [source], names = doc_blocks("docs/plugins.md", "py"), {}
    exec(source, names)
    workload, calls = build("flux-tiny", **SMALL | {"steps": steps}), []
    model, stage = workload.pipeline.transformer, names["EveryOtherStep"](None)
    model._repeated_blocks = None  # so that only running it shows them
    model.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    stage.check(workload.pipeline, [])
    model.forward = stage.compile(target_of(model))
    expected = draw(workload)
    target = target_of(model, **calls[0][1])
    assert [len(repeated_blocks(target)) for _ in range(2)] == [6, 6]
    assert torch.equal(draw(workload), expected)


def test_it_does_what_diffusers_own_switch_does(build):
    own = build("flux-tiny", **SMALL)
    own.pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.6))
    assert torch.equal(draw(cached(build, "first-block")), draw(own))


def test_magcache_follows_the_number_of_steps(build):
    own, ratios = build("flux-tiny", **SMALL), diffusers.hooks.mag_cache.FLUX_MAG_RATIOS
    config = diffusers.MagCacheConfig(threshold=0.6, mag_ratios=ratios, num_inference_steps=13)
    own.pipeline.transformer.enable_cache(config)
    workload = cached(build, "magcache")
    draw(workload)
    assert torch.equal(draw(workload, num_inference_steps=13), draw(own, num_inference_steps=13))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "compiler"),
    [
        ("first-block", "inductor-regional"),
        ("first-block", "dynamo:eager"),
        ("seacache", "dynamo:eager"),
        ("taylorseer", "dynamo:eager"),
        ("pyramid-attention", "dynamo:eager"),
        ("first-block", "fused"),
        ("magcache", "fused"),
        ("taylorseer", "fused"),
    ],
)
def test_under_a_compiler_it_is_the_same_and_compiles_once(build, name, compiler, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    expected, graphs_before = draw(cached(build, name), seed=1), compiler_activity().graphs
    denoisers = ["transformer", *["transformer_2"] * (MODELS[name] == "wan-tiny")]
    workload = cached(build, name, compiler, targets=denoisers)
    draw(workload)
    before = compiler_activity()
    assert compiler == "fused" or before.graphs > graphs_before
    torch.testing.assert_close(draw(workload, seed=1), expected, atol=1e-3, rtol=1e-3)
    assert compiler_activity() == before


@pytest.mark.parametrize("spec", CACHES, ids=lambda spec: spec.name)
def test_options_are_those_of_the_configuration_class(spec):
    theirs = {each.name for each in fields(getattr(diffusers.hooks, spec.options.config_class))}
    assert {each.name for each in fields(spec.options)} - theirs == {"targets"}
    for strength in spec.strengths:
        Stack.named(spec.name, Registry()).with_options(strength, "")


@pytest.mark.parametrize(
    ("stack", "options", "error", "words"),
    [
        ("cache:first-block", {"treshold": 1}, ConfigError, "threshold"),
        ("cache:first-block", {"threshold": -1}, ConfigError, "threshold"),
        ("cache:first-block+aoti", {}, ConfigError, "cannot be stacked"),
        ("cache:first-block+cache:magcache", {}, ConfigError, "of the kind cache"),
        ("cache:magcache", {}, Unsupported, "needs the option mag_ratios"),
    ],
)
def test_mistakes_are_named(stack, options, error, words):
    with pytest.raises(error, match=words):
        optimize(tiny_pipelines.wan(), stack, **options)


def test_models_without_a_cache_or_with_one_already_are_refused(build):
    with pytest.raises(Unsupported, match="no step cache for UNet2DConditionModel"):
        optimize(tiny_pipelines.sdxl(), "cache:first-block")
    pipeline = build("flux-tiny", **SMALL).pipeline
    with pytest.raises(Unsupported, match="only for Wan's text-to-video"):
        optimize(pipeline, "cache:seacache")
    pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig())
    with pytest.raises(Unsupported, match="already has a step cache"):
        optimize(pipeline, "cache:magcache")
