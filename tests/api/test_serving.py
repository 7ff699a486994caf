"""`restore`, an `optimize` that fails, and calls from several threads."""

import copy
import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import diffusers
import pytest
import torch
from torch.nn import functional

import bench_backends as bb
from bench_backends.core.models.evidence import LayerCounter
from bench_backends.core.models.stacked_backend import StackedBackend
from bench_backends.core.models.targets import make_target
from bench_backends.testing import check_restore, check_threads
from bench_backends.testing.changes import small_model
from bench_backends.toolkit.attention import in_place_of_torchs
from cache_checks import BOLD_OPTIONS
from support import PLANTED
from tiny_pipelines import small_flux

pytestmark = pytest.mark.slow

COMPILERS = ["eager", "dynamo:eager", "inductor", "inductor-regional", "aoti", "aoti-regional"]
ON_FLUX = ["fused", "attention:_native_math", "attention:_native_math+fused"]
IN_8_BITS = ["fused-fp8", "fused-int8", "fp8-linear", "int8-linear", "int8-linear+fused"]
CACHES = sorted(BOLD_OPTIONS.keys() - {"cache:seacache"})
PATIENCE_S = 30


@pytest.fixture(autouse=True)
def _planted(monkeypatch):
    monkeypatch.syspath_prepend(PLANTED)


def flux(device):
    return small_flux(torch.bfloat16, device, num_single_layers=1)


@pytest.mark.parametrize("backend", [*COMPILERS, "inductor-max-autotune", "copies", "copiesblocks"])
def test_each_compiler_is_restored_and_serves_threads(backend):
    assert check_restore(backend) == "restored"
    check_threads(backend)


@pytest.mark.parametrize("backend", [*ON_FLUX, *IN_8_BITS])
def test_each_of_our_own_is_restored_or_refuses_and_serves_threads(backend, device):
    expected = "refused" if backend in IN_8_BITS else "restored"
    assert check_restore(backend, *flux(device)) == expected
    check_threads(backend, *flux(device))


@pytest.mark.parametrize("cache", CACHES)
def test_each_cache_is_restored_and_serves_threads(cache):
    options = BOLD_OPTIONS[cache] | ({"mag_ratios": [1.0] * 4} if "mag" in cache else {})
    assert check_restore(cache, **options) == "restored"
    check_threads(cache, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["inductor", "inductor-regional", "aoti"])
def test_cuda_graphs_are_restored_and_serve_threads(backend):
    assert check_restore(backend, device="cuda", cuda_graphs=True) == "restored"
    check_threads(backend, device="cuda", cuda_graphs=True)


@pytest.mark.gpu
def test_cuda_graph_trees_capture_in_a_thread_that_never_used_the_gpu():
    """In a new process, since threads that have ended leave their handles to later ones."""
    script = """if True:
        from concurrent.futures import ThreadPoolExecutor
        import torch, bench_backends as bb

        model = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.Linear(6, 6)).cuda().eval()
        x = torch.randn(2, 8, 8, 8, device="cuda")
        call = torch.no_grad()(lambda: model(x))
        expected = call()
        bb.optimize(model, "inductor", cuda_graphs=True)
        call()
        with ThreadPoolExecutor(1) as pool:
            for _ in range(3):
                got = pool.submit(call).result()
                torch.testing.assert_close(got, expected, atol=1e-2, rtol=0)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.parametrize("backend", ["inductor", "inductor-regional"])
def test_cuda_graphs_need_a_gpu_and_no_example(backend, device):
    model, inputs = small_model(device)
    expected = model(**inputs)
    if device == "cpu":
        with pytest.raises(bb.Unsupported, match="every input on a GPU"):
            bb.optimize(model, backend, cuda_graphs=True)
        return
    bb.optimize(model, backend, cuda_graphs=True)
    for _ in range(3):
        model(**inputs)
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(model(**inputs), expected)
    assert any("GraphLaunch" in event.name for event in profile.events())


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["fused", "fused-fp8"])
@pytest.mark.parametrize("name", ["flux2-klein", "z-image"])
def test_four_requests_of_new_sizes_on_two_streams(build, name, backend):
    """One thread captures a graph while the others encode, draw noise, replay and decode."""
    pipeline = bb.optimize(build(name, torch.bfloat16, "cuda", depth=1).pipeline, backend)
    streams = [torch.cuda.Stream() for _ in range(2)]

    def draw(number):
        own = copy.copy(pipeline)
        own.scheduler = copy.deepcopy(pipeline.scheduler)
        call = {"height": 512, "width": 512 + 64 * number, "num_inference_steps": 3}
        call |= {"generator": torch.Generator("cuda").manual_seed(number), "output_type": "np"}
        with torch.cuda.stream(streams[number % 2]):
            return torch.from_numpy(own(prompt=f"{number} cats", **call).images)

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(draw, range(6)))
    assert all(map(torch.equal, together, map(draw, range(6))))


def test_the_checks_fail_a_backend_that_shares_its_output_or_leaves_a_trace(monkeypatch):
    with pytest.raises(AssertionError, match="got another result"):
        check_threads("sharesitsoutput")
    monkeypatch.setattr(functional, "layer_norm", functional.layer_norm)
    with pytest.raises(AssertionError, match="the output is not eager's"):
        check_restore("patchestorch")


def test_a_second_build_may_differ_by_rounding_and_only_on_a_gpu(monkeypatch, device):
    def check(growth):
        monkeypatch.setattr("planted_bench.backends.Drifts.growth", growth)
        return check_restore("drifts", device=device)

    assert check(1 + 1e-6 if device == "cuda" else 1) == "restored"
    with pytest.raises(AssertionError, match="applied again"):
        check(1.002 if device == "cuda" else 1 + 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ON_FLUX)
def test_our_own_give_the_same_bits_when_applied_again(backend):
    model, inputs = flux("cuda")
    first = bb.optimize(model, backend, example=inputs)(**inputs)[0].clone()
    again = bb.optimize(bb.restore(model), backend, example=inputs)(**inputs)[0]
    assert torch.equal(again, first)


@pytest.mark.parametrize(
    ("name", "backend", "options"),
    [
        ("flux-tiny", "cache:extrapolate+fused", {}),
        ("hunyuan-dit-tiny", "fused", {}),
        ("flux-tiny", "cache:first-block+dynamo:eager", {"threshold": 10}),
        ("sdxl-tiny", "inductor-regional", {"fuse_qkv": True, "channels_last": True}),
    ],
)
def test_a_whole_pipeline_is_as_it_was(build, device, name, backend, options):
    size = {"height": 32, "width": 32, "steps": 3, "call": {"output_type": "pt"}}
    workload = build(name, device=device, **size | ({} if "sdxl" in name else {"depth": 2}))
    pipeline, expected = workload.pipeline, workload.generate().images

    def state():
        parts = pipeline.components.values()
        models = [each for each in parts if isinstance(each, torch.nn.Module)]
        layers = [pipeline.scheduler, *(layer for each in models for layer in each.modules())]
        weights = [each for model in models for each in model.state_dict().values()]
        storages = {each.untyped_storage().data_ptr() for each in weights}
        return (
            [(type(m), set(vars(m))) for m in layers],
            [w.stride() for w in weights],
            len(storages),
        )

    before = state()
    bb.optimize(pipeline, backend, **options)
    if "inductor" not in backend:
        assert not torch.equal(workload.generate().images, expected)
    assert bb.restore(pipeline) is pipeline
    assert state() == before
    assert torch.equal(workload.generate().images, expected)


@pytest.mark.parametrize("first", ["offload", "optimize"])
def test_offloading_outlasts_restore(build, first):
    workload = build("flux-tiny", steps=2, depth=1, call={"output_type": "latent"})
    pipeline, layers = workload.pipeline, LayerCounter(workload.pipeline.transformer)
    eager_runs = layers.count(workload.generate)
    steps = {
        "offload": partial(pipeline.enable_model_cpu_offload, device="cpu"),
        "optimize": partial(bb.optimize, pipeline, "traces", targets=["transformer"]),
    }
    for name in sorted(steps, key=first.__ne__):
        steps[name]()
    workload.generate()
    bb.restore(pipeline)
    assert [layers.count(workload.generate) for _ in range(2)] == [eager_runs] * 2
    assert "_hf_hook" in vars(pipeline.transformer)


def test_what_the_user_changed_meanwhile_stays(device):
    model, inputs = small_flux(device=device)
    twin = copy.deepcopy(model)
    bb.optimize(model, "fused")
    for each in (model, twin):
        each.transformer_blocks[0].attn.to_k.weight.mul_(2)
        each.proj_out.register_forward_hook(lambda _, __, output: -output)
    assert torch.equal(bb.restore(model)(**inputs)[0], twin(**inputs)[0])


@pytest.mark.parametrize("backend", ["fused", "dynamo:eager"])
@pytest.mark.parametrize("is_on_first", [True, False])
def test_a_cache_of_the_users_own_may_come_and_go(device, backend, is_on_first):
    model, inputs = small_flux(device=device, num_layers=2)
    layers = LayerCounter(model)
    expected, eager_runs = model(**inputs)[0], layers.count(partial(model, **inputs))
    switch_on = partial(model.enable_cache, diffusers.FirstBlockCacheConfig())
    apply, undo = partial(bb.optimize, model, backend), partial(bb.restore, model)
    off_first, off_last = [switch_on, apply, model.disable_cache, undo], [apply, switch_on, undo]
    for step in off_first if is_on_first else [*off_last, model.disable_cache]:
        step()
    assert layers.count(partial(model, **inputs)) == eager_runs
    assert torch.equal(model(**inputs)[0], expected)
    apply()


@pytest.mark.parametrize("made_in_it", [True, False])
def test_inference_mode_may_differ_between_building_and_optimizing(device, made_in_it):
    with torch.inference_mode(made_in_it), torch.no_grad():
        model, inputs = small_flux(device=device)
    expected = model(**inputs)[0]
    with torch.inference_mode(not made_in_it), torch.no_grad():
        torch.testing.assert_close(bb.optimize(model, "fused")(**inputs)[0], expected)
        bb.restore(model.requires_grad_(False))
    assert {(w.is_inference(), w.requires_grad) for w in model.parameters()} == {
        (made_in_it, False)
    }
    assert torch.equal(model(**inputs)[0], expected)


def test_each_part_is_restored_or_dropped_alone(build, device):
    pipeline = bb.optimize(build("flux-tiny", device=device, depth=1).pipeline, "fused")
    denoiser = weakref.ref(pipeline.transformer.transformer_blocks[0].ff.net[2].weight)
    other = copy.copy(pipeline)
    other.transformer = small_flux(device=device)[0]
    bb.optimize(bb.restore(other), "fused", targets=["vae.decode"])
    assert "forward" in vars(pipeline.transformer)
    bb.optimize(bb.restore(pipeline), "fused").transformer = None
    gc.collect()
    assert (denoiser(), "decode" in vars(pipeline.vae)) == (None, True)


def test_old_weights_that_someone_still_holds_do_not_come_back():
    model, _ = flux("cpu")
    held = list(model.parameters())
    bb.optimize(model, "int8-linear")
    with pytest.raises(bb.Unsupported, match="cannot be undone"):
        bb.restore(model)
    del held


def test_a_forward_that_was_wrapped_afterwards_is_refused_by_name():
    model, inputs = small_model("cpu")
    compiled = bb.optimize(model, "copies").forward
    model.forward = lambda x: -compiled(x)
    with pytest.raises(bb.Unsupported, match=r"model\.forward was replaced or hooked"):
        bb.restore(model)
    assert torch.equal(model(**inputs), -compiled(**inputs))


@pytest.mark.parametrize("backend", ["int8-linear", "fused-fp8"])
def test_8_bits_free_the_weights_and_restore_names_one(backend, device):
    model, _ = flux(device)
    weight = weakref.ref(model.transformer_blocks[0].attn.to_q.weight.untyped_storage())
    bb.optimize(model, backend)
    assert weight() is None
    with pytest.raises(bb.Unsupported, match=rf"{backend} cannot be undone: .*blocks\.0\..* freed"):
        bb.restore(model)


@pytest.mark.parametrize("stages", ["attention:_native_math", "int8-linear", "fp8-linear"])
def test_an_optimize_that_fails_leaves_the_model_as_it_was(stages):
    model, inputs = flux("cpu")
    expected, classes = model(**inputs)[0], [*map(type, model.modules())]
    with pytest.raises(RuntimeError, match="half-way"):
        bb.optimize(model, f"{stages}+failshalfway")
    assert [*map(type, model.modules())] == classes
    assert torch.equal(model(**inputs)[0], expected)
    bb.optimize(model, stages)


def test_without_room_for_the_original_weights_a_failure_is_never_silent(monkeypatch):
    monkeypatch.setattr("bench_backends.core.models.applied.free_bytes", lambda _: 0)
    model, inputs = flux("cpu")
    with pytest.raises(RuntimeError, match="half-way"):
        bb.optimize(model, "int8-linear+failshalfway")
    with pytest.raises(bb.Unsupported, match=r"failed part-way.*load the model again"):
        model(**inputs)


class Pauses(torch.nn.Module):
    """Wraps the model as `torch.compile(module)` does, and counts the calls that reach it."""

    def __init__(self, model):
        super().__init__()
        self.run, self.calls, self.is_inside = model.__call__, 0, threading.Event()

    def forward(self, x):
        self.calls += 1
        self.is_inside.set()
        threading.Event().wait(0.1)
        return self.run(x)


def test_a_call_that_begins_amid_another_runs_compiled_too():
    model, inputs = small_model("cpu")
    expected, compiled, stage = model(**inputs), Pauses(model), bb.Backend(None)
    holder, part = torch.nn.ModuleDict({"model": model}), bb.Part("model", "model")
    stage.compile = lambda target: compiled
    target = make_target(holder, part, [], torch.device("cpu"))
    StackedBackend({"compiler": stage}).apply(holder, [part], [target])
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(torch.no_grad()(model), **inputs)
        assert compiled.is_inside.wait(PATIENCE_S)
        outputs = [model(**inputs), first.result(PATIENCE_S), model(**inputs)]
    assert compiled.calls == 3
    assert all(torch.equal(each, expected) for each in outputs)


def test_another_threads_attention_stage_is_no_change_to_this_model(monkeypatch):
    model, inputs = small_flux()
    attend = functional.scaled_dot_product_attention
    monkeypatch.setattr(functional, attend.__name__, lambda **given: 2 * attend(**given))
    expected = bb.optimize(model, "copies")(**inputs)[0]
    with in_place_of_torchs(lambda query, **_: -query), ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(torch.no_grad()(model), **inputs).result()[0], expected)
