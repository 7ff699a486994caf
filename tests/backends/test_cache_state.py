"""A generation's state is its own: with threads, shared denoisers, and loops of the user's own."""

import copy
import threading
import weakref
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

import diffusers
import pytest
import torch

import tiny_pipelines
from bench_backends import Backend, Part, Unsupported, optimize
from bench_backends.core.models.stacked_backend import StackedBackend
from bench_backends.core.models.targets import make_target
from bench_backends.toolkit.generations import pipeline_call
from cache_checks import BOLD_OPTIONS, Stop, computed_calls
from support import doc_blocks
from tiny_pipelines import small_flux, small_flux_inputs

MANUALS = "the manual's"
OURS = "cache:extrapolate"
EACH_WAY = ["cache:taylorseer", OURS, MANUALS]
PATIENCE_S = 30


class Pipeline(diffusers.DiffusionPipeline):
    def __init__(self, transformer, scheduler):
        super().__init__()
        self.register_modules(transformer=transformer, scheduler=scheduler)

    def __call__(self, seed, steps=6, on_step=lambda step: None):
        self.scheduler.set_timesteps(steps)
        latents = denoise(self.transformer, self.scheduler, seed, on_step)
        self.maybe_free_model_hooks()
        return latents


INPUTS = small_flux_inputs()


@torch.no_grad()
def denoise(model, scheduler, seed, on_step=lambda step: None):
    generator = torch.Generator().manual_seed(seed)
    latents = torch.randn(INPUTS["hidden_states"].shape, generator=generator)
    for step, timestep in enumerate(scheduler.timesteps):
        now = {"hidden_states": latents, "timestep": timestep.expand(len(latents)) / 1000}
        with model.cache_context("cond"):
            output = model(**INPUTS | now | {"return_dict": False})[0]
        latents = scheduler.step(output, timestep, latents)[0]
        on_step(step)
    return latents


def apply(pipeline, stages):
    part = Part("transformer", "transformer")
    target = make_target(pipeline, part, [], torch.device("cpu"))
    StackedBackend(stages).apply(pipeline, [part], [target])
    return pipeline


def cached(cache, scheduler=diffusers.FlowMatchEulerDiscreteScheduler):
    pipeline = Pipeline(small_flux(num_layers=2)[0], scheduler())
    if cache != MANUALS:
        return optimize(pipeline, cache, **BOLD_OPTIONS[cache])
    [source], names = doc_blocks("docs/plugins.md", "py"), {}
    exec(source, names)
    return apply(pipeline, {"cache": names["EveryOtherStep"](None)})


def twin_of(pipeline):
    return Pipeline(pipeline.transformer, copy.deepcopy(pipeline.scheduler))


def in_thread(work):
    """A daemon, so that a deadlock fails the test and does not hang the suite."""
    future = Future()

    def run():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@pytest.mark.parametrize("cache", [*sorted(BOLD_OPTIONS.keys() - {"cache:seacache"}), MANUALS])
def test_requests_in_threads_get_what_they_would_alone(cache):
    first = cached(cache)
    requests = [(first, 1, 5), (twin_of(first), 2, 9), (twin_of(first), 3, 6)]
    alone = [pipeline(*arguments) for pipeline, *arguments in requests]
    # Each call lets the other threads run in its middle.
    pause = threading.Event().wait
    first.transformer.x_embedder.register_forward_hook(lambda *_: pause(0.002) or None)
    futures = [
        in_thread(lambda pipeline=pipeline, given=given: pipeline(*given, lambda _: pause(0.002)))
        for pipeline, *given in requests
    ]
    for future, expected in zip(futures, alone, strict=True):
        assert torch.equal(future.result(PATIENCE_S), expected)


@pytest.mark.parametrize("cache", EACH_WAY)
@pytest.mark.parametrize("is_own_loop", [False, True])
def test_nobody_waits_for_an_interrupted_generation(cache, is_own_loop):
    def stop(step):
        if step == 2:
            raise Stop

    pipeline = cached(cache)
    other, expected = twin_of(pipeline), pipeline(1)
    pipeline.scheduler.set_timesteps(6)
    own_loop = partial(denoise, pipeline.transformer, pipeline.scheduler)
    with pytest.raises(Stop) as kept:  # its traceback keeps the generation's frames alive
        (own_loop if is_own_loop else pipeline)(2, on_step=stop)
    for each in (other, pipeline):
        assert torch.equal(in_thread(lambda each=each: each(1)).result(PATIENCE_S), expected), kept


@pytest.mark.parametrize("cache", ["cache:taylorseer", OURS])
def test_a_generation_within_another_is_served_or_refused(cache):
    def with_another_inside(pipeline):
        return pipeline(1, on_step=lambda step: step == 2 and twin_of(pipeline)(2))

    pipeline = cached(cache)
    assert torch.equal(with_another_inside(pipeline), pipeline(1))
    with pytest.raises(Unsupported, match="one state for both"):
        in_thread(lambda: with_another_inside(cached(MANUALS))).result(PATIENCE_S)


@pytest.mark.parametrize("cache", EACH_WAY)
def test_two_threads_with_one_scheduler_are_both_refused(cache):
    def start_another(step):
        with pytest.raises(Unsupported, match="one scheduler"):
            in_thread(lambda: pipeline(2)).result(PATIENCE_S)

    pipeline = cached(cache, diffusers.DDIMScheduler)
    expected = pipeline(1)
    with pytest.raises(Unsupported, match="one scheduler"):
        pipeline(1, on_step=start_another)
    assert torch.equal(pipeline(1), expected)


@pytest.mark.parametrize("cache", EACH_WAY)
@pytest.mark.parametrize(
    "scheduler", [diffusers.FlowMatchEulerDiscreteScheduler, diffusers.DDIMScheduler]
)
def test_a_loop_of_ones_own_is_served_if_it_follows_the_pipelines_scheduler(cache, scheduler):
    pipeline = cached(cache, scheduler)
    model, expected = pipeline.transformer, [pipeline(seed) for seed in (1, 2)]
    if cache == OURS and scheduler is diffusers.DDIMScheduler:
        pipeline.scheduler.set_timesteps(6)
        with pytest.raises(Unsupported, match="cannot see whether DDIM adds noise"):
            denoise(model, pipeline.scheduler, 1)
        return
    computed = computed_calls(model, model.transformer_blocks[1].ff)
    for seed, picture in enumerate(expected, start=1):
        pipeline.scheduler.set_timesteps(6)
        assert torch.equal(denoise(model, pipeline.scheduler, seed), picture)
    assert not all(computed)
    with pytest.raises(Unsupported, match="must call set_timesteps"):
        denoise(model, pipeline.scheduler, 3)


@pytest.mark.parametrize("cache", EACH_WAY)
def test_a_loop_with_a_scheduler_of_its_own_is_refused(cache):
    pipeline, scheduler = cached(cache), diffusers.FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(6)
    with pytest.raises(Unsupported, match="must call set_timesteps on the pipeline's scheduler"):
        denoise(pipeline.transformer, scheduler, 1)


@pytest.mark.parametrize("cache", EACH_WAY)
def test_a_pipeline_that_keeps_its_timesteps_starts_afresh_too(cache):
    pipeline = cached(cache, diffusers.DDIMScheduler)
    expected = pipeline(1, steps=5)
    pipeline.scheduler.set_timesteps = lambda steps: None
    pipeline(2)
    assert torch.equal(pipeline(1), expected)


def test_a_generations_state_is_freed_when_it_ends():
    pipeline, kept = cached("cache:pyramid-attention"), []
    attention = pipeline.transformer.transformer_blocks[0].attn
    attention.register_forward_hook(lambda *hooked: kept.append(weakref.ref(hooked[-1][0])))
    pipeline(1)  # the trial
    kept.clear()
    pipeline(1, on_step=lambda step: kept[-1]().sum())
    assert [each() for each in kept] == [None] * 6


def test_the_pipelines_call_is_found_with_its_arguments():
    found, modular = [], tiny_pipelines.modular_sdxl()
    plain = Pipeline(small_flux()[0], diffusers.DDIMScheduler())
    plain(1, steps=1, on_step=lambda _: found.append(pipeline_call()))
    modular.unet.register_forward_hook(lambda *_: found.append(pipeline_call()))
    modular(prompt="a", num_inference_steps=1, height=16, width=16, eta=0.5)
    assert (found[0].pipeline, found[0].variables["seed"]) == (plain, 1)
    assert (found[1].pipeline, found[1].variables["eta"]) == (modular, 0.5)
    assert pipeline_call() is None


def test_the_guard_tells_a_caches_state_from_a_users_change():
    class KeepsStateOnTheModel(Backend):
        def compile(self, target):
            target.module.history = SimpleNamespace(steps=0)
            return lambda *args, **kwargs: target.forward(*args, **kwargs)

    class FollowsNothing(Backend):
        def compile(self, target):
            return lambda *args, **kwargs: target.forward(*args, **kwargs)

    stages = {"cache": KeepsStateOnTheModel(None), "compiler": FollowsNothing(None)}
    pipeline = apply(Pipeline(small_flux()[0], diffusers.DDIMScheduler()), stages)
    expected = pipeline(1)
    pipeline.transformer.history.steps = 6
    assert torch.equal(pipeline(1), expected)
    pipeline.transformer.norm_out.norm.eps = 1.0
    with pytest.raises(Unsupported, match="eps was"):
        pipeline(1)
