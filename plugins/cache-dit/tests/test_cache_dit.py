import copy
from concurrent.futures import ThreadPoolExecutor
from pkgutil import resolve_name

import cache_dit
import pytest
import torch

from bench_backends import Unsupported, optimize
from bench_backends.core.registry import Registry
from bench_backends.testing import check_backend, check_changes, check_plugin, check_restore
from bench_backends.toolkit.models import LayerCounter, tensors_in

BOLD = {"Fn_compute_blocks": 1, "max_warmup_steps": 2, "residual_diff_threshold": 0.9}
SMALL = {"depth": 2, "height": 32, "width": 32, "steps": 8}


def build(name):
    spec = Registry().workload(name)
    options = spec.options(**{**spec.defaults, **spec.fixed, **SMALL})
    return resolve_name(spec.factory)(options, torch.device("cpu"), torch.float32)


def draw(workload, seed=0, **changes):
    call = workload.arguments(other=False) | {"output_type": "latent"} | changes
    return workload.pipeline(**call, generator=torch.Generator().manual_seed(seed))[0]


def test_plugin_loads():
    check_plugin("bench-backends-cache-dit")


def test_it_skips_work_in_a_worker_under_a_compiler():
    row = check_backend(
        "cache:dbcache+dynamo:eager",
        "flux-tiny",
        options=BOLD,
        device="cpu",
        targets=["transformer"],
        workload_options=SMALL | {"text_encoders": False},
    )
    assert row.skipped_share > 0.3


def test_it_is_restored():
    assert check_restore("cache:dbcache", **BOLD) == "restored"


def test_changes_to_a_model_are_followed():
    results = check_changes("cache:dbcache", **BOLD)
    assert {results[change] for change in ("a hook", "load_state_dict")} == {"followed"}


@pytest.mark.parametrize(
    "name",
    [
        "flux-tiny",
        "flux2-klein-tiny",
        "hunyuan-dit-tiny",
        "qwen-image-tiny",
        "wan-tiny",
        "z-image-tiny",
    ],
)
def test_it_skips_work_and_each_generation_is_its_own(name):
    eager, cached, firsts = build(name), build(name), []
    optimize(cached.pipeline, "cache:dbcache", **BOLD)
    runs = []
    for workload in (eager, cached):
        outputs, model = [], workload.pipeline.transformer
        with model.register_forward_hook(lambda *hooked, to=outputs: to.append(hooked[-1])):
            runs.append(LayerCounter(model).count(lambda each=workload: draw(each)))
        firsts.append(tensors_in(outputs[0]))
    torch.testing.assert_close(*firsts)
    assert runs[1] < runs[0]
    expected = draw(cached)
    draw(cached, seed=1, num_inference_steps=3, height=64)
    assert torch.equal(draw(cached), expected)


@pytest.mark.parametrize("order", [None, 1])
def test_with_guidance_in_two_calls_it_does_what_cache_dits_own_switch_does(order):
    ours, theirs = build("qwen-image-tiny"), build("qwen-image-tiny")
    optimize(ours.pipeline, "cache:dbcache", **BOLD, taylorseer_order=order)
    got = draw(ours)
    assert not torch.equal(got, draw(theirs))
    calibrator = order and cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=order)
    cache_dit.enable_cache(theirs.pipeline, cache_dit.DBCacheConfig(**BOLD), calibrator)
    try:
        assert torch.equal(got, draw(theirs))
    finally:
        cache_dit.disable_cache(theirs.pipeline)  # it has patched the class


def test_threads_under_a_compiler_get_what_they_would_alone_and_compile_nothing():
    first = build("qwen-image-tiny")
    optimize(first.pipeline, "cache:dbcache+inductor-regional", targets=["transformer"], **BOLD)
    second, scheduler = copy.copy(first), copy.deepcopy(first.pipeline.scheduler)
    second.pipeline = type(first.pipeline).from_pipe(first.pipeline, scheduler=scheduler)
    alone = [draw(first, 1), draw(second, 2)]
    with torch.compiler.set_stance("fail_on_recompile"), ThreadPoolExecutor() as pool:
        assert all(map(torch.equal, pool.map(draw, [first, second], [1, 2]), alone))


def test_it_runs_after_offloading():
    plain, offloaded = build("flux-tiny"), build("flux-tiny")
    offloaded.pipeline.enable_model_cpu_offload(device="cpu")
    for workload in (plain, offloaded):
        optimize(workload.pipeline, "cache:dbcache", **BOLD)
    assert all(torch.equal(draw(offloaded), draw(plain)) for _ in range(2))


def test_what_it_cannot_skip_is_refused():
    with pytest.raises(Unsupported, match=r"no adapter for UNet2DConditionModel.*extrapolate"):
        optimize(build("sdxl-tiny").pipeline, "cache:dbcache")
    workload = build("qwen-image-tiny")
    optimize(workload.pipeline, "cache:dbcache", Fn_compute_blocks=2)
    with pytest.raises(Unsupported, match="can skip nothing"):
        draw(workload)
