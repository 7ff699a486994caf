"""`cache:extrapolate` in diffusers' pipelines, under compilers, and in a run or a tune."""

import diffusers
import pytest
import torch
from torch import nn

import tiny_pipelines
from bench_backends import Unsupported, compare, optimize, tune
from support import ROOT

CACHE = "cache:extrapolate"
SMALL = {"depth": 1, "height": 32, "width": 32, "steps": 8}


def draw(workload, **changes):
    workload._arguments |= {"output_type": "latent"} | changes
    return next(each for each in workload.generate().values() if each is not None)


def counting(pipeline, name):
    """The calls that reach the model's own code."""
    calls, module = [], getattr(pipeline, name)
    first = next(layer for layer in module.modules() if isinstance(layer, nn.Linear))
    first.register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "options", "denoisers"),
    [
        ("sdxl", {}, ["unet"]),
        ("modular_sdxl", {}, ["unet"]),
        ("sd3", {}, ["transformer"]),
        ("pixart", {}, ["transformer"]),
        ("img2img", {"call": {"strength": 0.5}, "steps": 32}, ["unet"]),
        ("controlled", {"arguments": {"nets": 2}}, ["unet", "controlnet"]),
    ],
)
def test_any_pipeline_runs_half_its_steps_and_stays_close(build, function, options, denoisers):
    def run(**cache):
        sizes = {"height": 16, "width": 16, "steps": 16} | options
        workload = build(f"{ROOT}/tests/tiny_pipelines.py:{function}", **sizes)
        workload.pipeline.scheduler.register_to_config(clip_sample=False)  # it makes noise chaotic
        if cache:
            optimize(workload.pipeline, CACHE, **cache)
        calls = [counting(workload.pipeline, name) for name in denoisers]
        return draw(workload), [len(each) for each in calls]

    exact, all_calls = run()
    half, calls = run(keep=0.5)
    assert [2 * each for each in calls] == all_calls
    assert half.dist(exact) < run(keep=0.1)[0].dist(exact) / 2
    assert torch.equal(run(keep=1)[0], exact)


@pytest.mark.slow
def test_a_second_denoiser_computes_its_first_step(build):
    workload = build("wan-tiny", steps=12, depth=1, guidance=1)
    optimize(workload.pipeline, CACHE, keep=0.17, schedule="xx----------")
    calls = [counting(workload.pipeline, name) for name in ("transformer", "transformer_2")]
    assert draw(workload).isfinite().all()
    assert [len(each) for each in calls] == [2, 1]


@pytest.mark.slow
def test_it_outlasts_offloading(build):
    expected, workload = build("flux-tiny", **SMALL), build("flux-tiny", **SMALL)
    workload.pipeline.enable_model_cpu_offload(device="cpu")
    for each in (expected, workload):
        optimize(each.pipeline, CACHE)
    assert all(torch.equal(draw(workload), draw(expected)) for _ in range(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "options"),
    [
        ("dynamo:eager", {"fullgraph": True}),
        ("fused", {}),
        ("aoti-regional", {}),
        pytest.param("inductor", {"cuda_graphs": True}, marks=pytest.mark.gpu),
    ],
)
def test_under_a_compiler_it_gives_the_same(build, device, compiler, options):
    if options.get("cuda_graphs") and device == "cpu":
        pytest.skip("CUDA graphs need a GPU")
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    plain, workload = (build("flux-tiny", dtype, device, **SMALL) for _ in range(2))
    optimize(plain.pipeline, CACHE)
    options |= {"example": workload.generate, "targets": ["transformer"]}
    optimize(workload.pipeline, f"{CACHE}+{compiler}", **options)
    expected = draw(plain).float()
    for _ in range(2):
        error = draw(workload).float().dist(expected) / expected.norm()
        assert error < (0.05 if device == "cuda" else 1e-4)


EDITS = {
    "replaced": torch.randn_like,
    "negated": torch.neg,
    "moved in place": lambda x: x.copy_(x.roll(1, dims=1)),
    "one picture": lambda x: torch.stack([x[0], torch.randn_like(x[1])]),
    "half of each": lambda x: torch.cat([x[:, :2], torch.randn_like(x[:, 2:])], dim=1),
}


@pytest.mark.parametrize("edit", [*EDITS, "nothing"])
def test_the_step_after_a_callback_edits_the_latents_is_computed(build, edit):
    workload = build("flux-tiny", **SMALL | {"steps": 20, "batch": 2})
    optimize(workload.pipeline, CACHE, schedule="xxx" + "-" * 17)
    calls = counting(workload.pipeline, "transformer")

    def callback(pipeline, step, timestep, tensors):
        return {"latents": EDITS[edit](tensors["latents"])} if step == 9 and edit in EDITS else {}

    draw(workload, callback_on_step_end=callback)
    assert len(calls) == 3 + (edit in EDITS)


@pytest.mark.gpu
def test_after_the_second_step_the_host_never_waits(build, monkeypatch):
    workload = build("flux-tiny", torch.bfloat16, "cuda", **SMALL)
    weights = [[1.0], [1.0], [-0.5, 1.5], [-0.5, 1.5], *[[0.25, -0.75, 1.5]] * 4]
    optimize(workload.pipeline, CACHE, schedule="x-x-x-x-", weights=weights)
    scheduler = workload.pipeline.scheduler
    own_step = scheduler.step

    def forbid_syncs(*args, **kwargs):
        result = own_step(*args, **kwargs)
        is_amid = 1 < scheduler.step_index < SMALL["steps"]
        torch.cuda.set_sync_debug_mode("error" if is_amid else "default")
        return result

    monkeypatch.setattr(scheduler, "step", forbid_syncs)
    try:
        assert draw(workload).isfinite().all()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.slow
def test_a_run_reports_the_share_that_it_skips(tmp_path):
    stack, small = f"{CACHE}+dynamo:eager", {"workload_options": SMALL, "samples": 2}
    row = compare([stack], "flux-tiny", out=tmp_path, device="cpu", **small)[stack]
    assert (row.status, row.lossy, row.skipped_share) == ("ok", True, 0.5)
    assert (row.step.timer, row.targets["transformer"].compiled) == ("generation", True)


@pytest.mark.slow
def test_tune_chooses_the_steps_and_stores_them_in_the_recipe(tmp_path):
    limits = {"backends": CACHE, "min_psnr": 40, "samples": 3, "generations": 3}
    source, small = f"{ROOT}/tests/tiny_pipelines.py:slow_sd3", {"steps": 12, "height": 16}
    run = tune(source, device="cpu", out=tmp_path, workload_options=small, **limits)
    options = run.winner.options
    assert any(each == {k: options[k] for k in each} for each in run.results[0].calibrated[CACHE])
    assert f'schedule = "{options["schedule"]}"' in run.tuning.recipe
    assert 'scheduler = "FlowMatchEulerDiscreteScheduler"' in run.tuning.recipe
    assert run.winner.label == f"{CACHE} [keep={options['keep']}]"
    with pytest.raises(Unsupported, match=rf"optimize\(pipe, '{CACHE}'(, keep=[\d.]+)?\)"):
        optimize(tiny_pipelines.pixart(), recipe=tmp_path / "recipe.toml")
    again = tune(source, device="cpu", out=tmp_path, workload_options=small, resume=True, **limits)
    assert [row.id for row in again] == [row.id for row in run]


@pytest.mark.slow
@pytest.mark.parametrize("steps", [10, 20])
def test_pndm_computes_its_warm_up_and_skips_from_there(build, steps):
    def run(**cache):
        workload = build(f"{ROOT}/tests/tiny_pipelines.py:sdxl", height=16, width=16, steps=steps)
        workload.pipeline.scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1)
        if cache:
            optimize(workload.pipeline, CACHE, **cache)
        calls = counting(workload.pipeline, "unet")
        return draw(workload), len(calls)

    (exact, _), (half, calls) = run(), run(keep=0.5)
    assert calls == 3 + (steps - 2) // 2
    assert half.dist(exact) < 0.1 * exact.norm()


@pytest.mark.slow
def test_under_the_users_own_compile(build):
    workload, graphs = build("flux-tiny", **SMALL), []
    optimize(workload.pipeline, CACHE)
    expected = draw(workload)
    workload.pipeline.transformer.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    torch.testing.assert_close(draw(workload), expected)
    assert any("scaled_dot_product_attention" in graph.code for graph in graphs)
