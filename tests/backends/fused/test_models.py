"""Whole models, against diffusers' own code."""

import copy
from functools import partial

import pytest
import torch
from diffusers import FluxTransformer2DModel
from peft import LoraConfig

from bench_backends import optimize
from bench_backends.core.models.capture import recording
from bench_backends.core.worker.profiling import find_syncs
from bench_backends.toolkit.quantised import QuantisedWeight
from fused_checks import error, small_denoiser
from support import bench

pytestmark = pytest.mark.slow

SMALL = {"flux-tiny": {"depth": 2, "text_tokens": 5}, "hunyuan-dit-tiny": {"depth": 6}}
LIMITS = {"fused": 0.02, "fused-fp8": 0.1, "fused-int8": 0.035}


@pytest.fixture
def step_of(build, device):
    """A denoiser, and a function that runs any such model on a real call: batch 2, not square."""

    def make(name, dtype=torch.float32, **options):
        batch = 2 if name == "flux-tiny" else 1  # guidance doubles HunyuanDiT's
        size = {"batch": batch, "height": 32, "width": 48, "steps": 2}
        workload = build(name, dtype, device, **size | SMALL[name] | options)
        model = workload.pipeline.transformer
        with recording({name: (model, "forward")}) as recorded:
            workload.generate()
        args, kwargs = recorded[name].last

        def run(model):
            def cast(x):
                return x.to(model.dtype) if torch.is_tensor(x) and x.dtype == dtype else x

            return model(*map(cast, args), **{key: cast(kwargs[key]) for key in kwargs})[0]

        return model, run

    return make


@pytest.mark.parametrize("name", SMALL)
def test_step_equals_eager_in_float32(step_of, name):
    model, run = step_of(name)
    expected = run(model)
    assert len(expected) == 2
    assert error(run(optimize(model, "fused")), expected) < 1e-5


@pytest.mark.parametrize(("name", "depth"), [("flux-tiny", 1), ("hunyuan-dit-tiny", 4)])
def test_step_in_float16_is_about_as_accurate_as_eager(step_of, name, depth):
    model, run = step_of(name, torch.float16, depth=depth)
    reference = run(copy.deepcopy(model).float())
    eager_error = error(run(model), reference)
    assert 0 < error(run(optimize(model, "fused")), reference) < 2 * eager_error


@pytest.mark.parametrize(("name", "depth"), [("flux-tiny", 1), ("hunyuan-dit-tiny", 4)])
@pytest.mark.parametrize(
    ("backend", "dtype", "least", "most"),
    [("fused-fp8", torch.bfloat16, 0.01, 0.1), ("fused-int8", torch.bfloat16, 0.002, 0.04)],
)
def test_8_bit_step_is_near_eager_and_frees_the_weights(
    step_of, name, depth, backend, dtype, least, most
):
    model, run = step_of(name, dtype, depth=depth)
    expected = run(model)
    assert least < error(run(optimize(model, backend)), expected) < most
    kinds = {key: type(weight) for key, weight in model.named_parameters()}
    linears = [key for key in kinds if ".attn" in key and ".to_" in key and "weight" in key]
    linears += [key for key in kinds if key.endswith(".norm1.linear.weight")]
    assert {kinds[key] for key in linears} == {QuantisedWeight}


@pytest.mark.gpu
@pytest.mark.parametrize("backend", LIMITS)
@pytest.mark.parametrize(("name", "depth"), [("flux-dev", 1), ("hunyuan-dit", 4)])
def test_full_width_at_batch_two_and_not_square(build, name, depth, backend):
    size = {"batch": 2, "height": 272, "width": 400, "steps": 2, "depth": depth}
    workload = build(name, torch.bfloat16, "cuda", text_encoders=False, **size)
    model = workload.pipeline.transformer
    with recording({name: (model, "forward")}) as recorded:
        workload.generate()
    args, kwargs = recorded[name].last
    expected = model(*args, **kwargs)[0]
    got = optimize(model, backend)(*args, **kwargs)[0]
    assert 0 < error(got, expected) < LIMITS[backend]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", LIMITS)
def test_long_sequences_go_to_our_hopper_kernels(build, backend):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    size = {"batch": 2, "height": 720, "width": 880, "steps": 1, "depth": 1}
    workload = build("flux-dev", torch.bfloat16, "cuda", text_encoders=False, **size)
    model = workload.pipeline.transformer
    with recording({"step": (model, "forward")}) as recorded:
        workload.generate()
    args, kwargs = recorded["step"].last
    expected = model(*args, **kwargs)[0]
    optimize(model, backend)(*args, **kwargs)
    with torch.profiler.profile() as profile:
        assert 0 < error(model(*args, **kwargs)[0], expected) < LIMITS[backend]
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["_fp8_attention" if backend == "fused-fp8" else "_attention"] == 3
    assert counts["_matmul"] >= 6


def test_live_pipeline_across_prompts_and_resolutions(build, device):
    pipeline = build("flux-tiny", device=device, depth=1).pipeline
    calls = [
        {"prompt": "a cat", "height": 16, "width": 16, "max_sequence_length": 5},
        {"prompt": "two dogs", "height": 16, "width": 16, "max_sequence_length": 5},
        {"prompt": "two dogs", "height": 32, "width": 16, "max_sequence_length": 9},
    ]

    def images():
        generate = partial(pipeline, num_inference_steps=2, output_type="pt")
        return [generate(**call, generator=torch.manual_seed(1)).images for call in calls]

    expected = images()
    assert error(*expected[:2]) > 0.01
    optimize(pipeline, "fused")
    # Convolutions on a GPU round to TF32.
    assert max(map(error, images(), expected)) < (1e-5 if device == "cpu" else 2e-3)


def test_decoder_with_attention_and_tiles(build, device):
    pipeline = build("flux-tiny", device=device).pipeline
    config = pipeline.vae.config | {"mid_block_add_attention": True, "sample_size": 32}
    vae = pipeline.vae = type(pipeline.vae).from_config(config).to(device)
    vae.enable_tiling()
    latents = torch.randn(1, 16, 2, 5, device=device)
    expected = vae.decode(latents).sample
    optimize(pipeline, "fused", targets=["vae.decode"])
    assert error(vae.decode(latents).sample, expected) < (1e-5 if device == "cpu" else 2e-3)


def test_hunyuan_scheduler_keeps_its_timesteps_on_the_host(build, device):
    pipeline = build("hunyuan-dit-tiny", device=device, depth=2).pipeline
    pipeline.scheduler.set_timesteps(3)
    expected = pipeline.scheduler.timesteps.tolist()
    scheduler = copy.deepcopy(optimize(pipeline, "fused").scheduler)
    scheduler.set_timesteps(3, device="meta")
    assert scheduler.timesteps.tolist() == expected


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "most_a_step"), [("flux-tiny", 0), ("hunyuan-dit-tiny", 2)])
def test_host_hardly_waits_between_steps(build, name, most_a_step):
    def syncs(steps):
        workload = build(name, device="cuda", steps=steps, **SMALL[name])
        optimize(workload.pipeline, "fused")
        workload.generate()
        return sum(sync.count for sync in find_syncs(workload.generate))

    few = syncs(2)
    assert 0 < few <= syncs(5) <= few + 3 * most_a_step


def test_float32_decoder_under_autocast(build, device):
    pipeline = build("flux-tiny", device=device).pipeline
    latents = torch.randn(1, 16, 2, 2, device=device, dtype=torch.half)
    expected = pipeline.vae.decode(latents.float()).sample
    optimize(pipeline, "fused", targets=["vae.decode"])
    with torch.autocast(device, torch.half):
        assert error(pipeline.vae.decode(latents).sample, expected) < 0.01


@pytest.mark.parametrize("unload", [False, True])
def test_lora_fused_into_the_weights_works(step_of, unload):
    model, run = step_of("flux-tiny", depth=1)
    plain = run(model)
    layers = ["to_q", "to_v", "proj_mlp", "norm.linear"]
    model.add_adapter(LoraConfig(r=2, target_modules=layers, init_lora_weights=False))
    expected = run(model)
    assert error(expected, plain) > 0.01
    model.fuse_lora()
    if unload:
        model.unload_lora()
    assert error(run(optimize(model, "fused")), expected) < 1e-5


def test_lora_fused_after_a_call_applies_once(step_of):
    model, run = step_of("flux-tiny", depth=1)
    eager = copy.deepcopy(model)
    optimize(model, "fused")
    for each in (eager, model):
        torch.manual_seed(0)
        layers = ["to_q", "norm.linear"]
        each.add_adapter(LoraConfig(r=2, target_modules=layers, init_lora_weights=False))
    run(model)
    model.fuse_lora()
    assert error(run(model), run(eager)) < 1e-5


def test_a_modulation_weight_that_is_not_contiguous_is_still_read_live(device):
    model, call = small_denoiser("flux", device=device)
    weight = model.transformer_blocks[0].norm1.linear.weight
    weight.data = weight.T.contiguous().T
    eager = copy.deepcopy(model)
    call(optimize(model, "fused"))
    for each in (model, eager):
        each.transformer_blocks[0].norm1.linear.weight.mul_(-4)
    assert error(call(model), call(eager)) < 2e-5


def test_weights_are_shared_with_the_model(step_of, tmp_path):
    model, run = step_of("flux-tiny", depth=1)
    other = copy.deepcopy(model)
    for weight in other.parameters():
        weight.mul_(1 + torch.randn_like(weight) / 4)
    first = run(optimize(model, "fused"))
    kept = first.clone()

    model.load_state_dict(other.state_dict())
    assert error(run(model), run(other)) < 1e-5 < error(first, run(other))
    assert torch.equal(first, kept)
    model.save_pretrained(tmp_path)
    saved = FluxTransformer2DModel.from_pretrained(tmp_path).to(model.device)
    torch.testing.assert_close(saved.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_both_pass_the_harness(tmp_path, device):
    config = """
        run = { targets = ["transformer"], samples = 2, generations = 2 }
        workload = { depth = 1, text_tokens = 4, steps = 2, height = 16, width = 32, batch = 2 }
    """
    arguments = ["--workload", "flux-tiny", "--device", device, "--backends", "fused,fused-fp8"]
    run = bench(tmp_path, *arguments, config=config)
    fused, fp8 = run.ok("fused"), run.ok("fused-fp8")
    assert (fused["lossy"], fp8["lossy"]) == (False, True)
    assert fused["error"] < fp8["error"]
    notes = fp8["targets"]["transformer"]["notes"]
    assert notes["fp8-attention"].startswith("not used, since")
    assert notes["cuda_graphs"] == (device == "cuda")
