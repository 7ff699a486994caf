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
NO_CACHE, NOT_WAN = "has no step cache", "only for Wan"
FAMILIES = ["flux", "flux2-klein", "hunyuan-dit", "qwen-image", "sdxl", "wan", "z-image"]
EXPECTED = {
    "cache:extrapolate": [OK, OK, OK, OK, OK, OK, OK],
    "cache:first-block": [OK, "fails on this call", NO_CACHE, OK, NO_CACHE, OK, NO_CACHE],
    "cache:magcache": [OK, OK, NO_CACHE, OK, NO_CACHE, OK, NO_CACHE],
    "cache:taylorseer": [OK, OK, NO_CACHE, OK, NO_CACHE, OK, NO_CACHE],
    "cache:seacache": [NOT_WAN, NOT_WAN, NO_CACHE, NOT_WAN, NO_CACHE, OK, NO_CACHE],
    "cache:pyramid-attention": [OK, OK, NO_CACHE, OK, NO_CACHE, OK, NO_CACHE],
    "cache:fastercache": [OK, OK, NO_CACHE, OK, NO_CACHE, OK, NO_CACHE],
}
"""For each family in turn, the words of the refusal."""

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
    parts = [part for part in find_parts(pipeline) if part.default and part.method == "forward"]
    denoisers = torch.nn.ModuleList(part.module(pipeline) for part in parts)

    def same_latents(model, args, kwargs):
        if args:
            return (firsts.setdefault(model, args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": firsts.setdefault(model, kwargs["hidden_states"])}

    for model in denoisers:
        model.register_forward_pre_hook(same_latents, with_kwargs=True)
        model.register_forward_hook(lambda *hooked: outputs.extend(tensors_in(hooked[-1])))
    for layer in denoisers.modules():
        if type(layer).__name__ in ("Timesteps", "TimestepEmbedder"):
            layer.register_forward_hook(lambda layer, _, output: firsts.setdefault(layer, output))
    return outputs, LayerCounter(denoisers).count(lambda: draw(workload))


@pytest.fixture(scope="module", params=WORKLOADS)
def family(request, build):
    with torch.no_grad():
        workload = build(request.param, **SMALL)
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
    words = EXPECTED[cache][FAMILIES.index(name.removesuffix("-tiny"))]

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
