"""Every built-in cache on every built-in family: right, or refused."""

import copy
import re

import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler

from bench_backends import Unsupported, optimize
from bench_backends.backends import bench_register_backends
from bench_backends.toolkit.models import LayerCounter, tensors_in
from bench_backends.toolkit.pipelines.parts import find_parts
from bench_backends.workloads import bench_register_workloads
from cache_checks import BOLD_OPTIONS, SMALL, distance, draw

OK = None
NO_CACHE, NOT_WAN, UNKNOWN = "has no step cache", "only for Wan", "not registered"
OTHERS = ["first-block", "magcache", "taylorseer", "seacache", "pyramid-attention", "fastercache"]
EXPECTED = {
    "flux": [OK, OK, OK, NOT_WAN, OK, OK],
    "flux2-klein": ["fails on this call", OK, OK, NOT_WAN, OK, OK],
    "qwen-image": [OK, OK, OK, NOT_WAN, OK, OK],
    "wan": [OK] * 6,
    **dict.fromkeys(
        ["qwen-image-2.1", "ltx2", "hunyuan-video-1.5", "minimax-h3"],
        (UNKNOWN, UNKNOWN, OK, NOT_WAN, OK, OK),
    ),
    **dict.fromkeys(
        ["hunyuan-dit", "sdxl", "z-image", "flux3", "krea2", "sd3.5-large"], (NO_CACHE,) * 6
    ),
}
"""For each of those caches in turn, the words of the refusal. Ours takes every model."""

OPTIONS = BOLD_OPTIONS | {"cache:magcache": {"mag_ratios": [1.0]}}
CACHES = [spec.name for spec in bench_register_backends() if spec.kind == "cache"]
WORKLOADS = [
    spec.name
    for spec in bench_register_workloads()
    if spec.name.endswith("-tiny") and spec.name != "lumiere-tiny"  # which has no scheduler
]


def standing_still(workload):
    """Every step has the first's latents and time embedding, so a right cache changes no output."""
    pipeline, outputs, firsts = workload.pipeline, [], {}
    parts = [part for part in find_parts(pipeline) if part.name.startswith(("transformer", "unet"))]
    denoisers = torch.nn.ModuleList(part.module(pipeline) for part in parts)

    def same_latents(model, args, kwargs):
        if args:
            return (firsts.setdefault(model, args[0]), *args[1:]), kwargs
        names = kwargs.keys() & {"hidden_states", "audio_hidden_states"}
        return args, kwargs | {k: firsts.setdefault((model, k), kwargs[k].clone()) for k in names}

    def same_time(layer, _, output):
        return firsts.setdefault(layer, output)[:1].expand_as(output).clone()

    for model in denoisers:
        model.register_forward_pre_hook(same_latents, with_kwargs=True)
        model.register_forward_hook(lambda *hooked: outputs.extend(tensors_in(hooked[-1])))
    for layer in denoisers.modules():
        if re.search("Timesteps$|TimestepEmbedder|Krea2Timestep", type(layer).__name__):
            layer.register_forward_hook(same_time)
    return outputs, LayerCounter(denoisers).count(lambda: draw(workload))


@pytest.fixture(scope="module", params=WORKLOADS)
def family(request, build):
    with torch.no_grad():
        workload = build(
            request.param,
            **SMALL | ({"width": 64, "height": 64} if "ltx2" in request.param else {}),
        )
        # Under new noise, the right output of a skipped step is not the one before.
        if isinstance(scheduler := workload.pipeline.scheduler, DDPMScheduler):
            workload.pipeline.scheduler = DDIMScheduler.from_config(scheduler.config)
        outputs, runs = standing_still(copy.deepcopy(workload))
    assert len({float(each.sum()) for each in outputs}) <= 4  # two prompts, two denoisers
    return request.param, workload, outputs, runs


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.slow
def test_it_is_right_or_refused(family, cache):
    name, workload, expected, eager_runs = family
    row = dict(zip(OTHERS, EXPECTED[name.removesuffix("-tiny")], strict=True), extrapolate=OK)
    words = row[cache.removeprefix("cache:")]

    def run():
        own = copy.deepcopy(workload)
        optimize(own.pipeline, cache, **OPTIONS.get(cache, {}))
        return standing_still(own)

    if words is not OK:
        with pytest.raises(Unsupported, match=rf"{re.escape(cache)} .*{words}.*cache:extrapolate"):
            run()
        return
    outputs, runs = run()
    assert runs < eager_runs
    assert max(distance(*pair) for pair in zip(outputs, expected, strict=True)) < 1e-4
