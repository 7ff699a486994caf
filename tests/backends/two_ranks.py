"""A rank of test_context_parallel.py. It writes how far each case is from one process's result."""

import copy
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, FlowMatchEulerDiscreteScheduler, WanPipeline

import bench_backends as bb
from fused_checks import error, load_lora, lora_for, small_denoiser


def split(model, **options):
    model.enable_parallelism(config=ContextParallelConfig(ulysses_degree=2, **options))
    return model


def step(family, backend, dtype=torch.float32, has_lora=False, is_split_first=True, **options):
    model, call = small_denoiser(family, dtype)
    if has_lora:
        load_lora(model, lora_for(model, 2, seed=1), "a")
    expected = call(bb.optimize(copy.deepcopy(model), backend, **options))
    if is_split_first:
        return error(call(bb.optimize(split(model), backend, **options)), expected)
    return error(call(split(bb.optimize(model, backend, **options))), expected)


def uneven_tokens():
    model, call = small_denoiser("flux")
    three = {"encoder_hidden_states": torch.randn(2, 3, 4), "txt_ids": torch.rand(3, 3)}
    expected = call(model, **three)
    return error(call(bb.optimize(split(model, ulysses_anything=True), "fused"), **three), expected)


def pipeline_of(model):
    return WanPipeline(None, None, None, FlowMatchEulerDiscreteScheduler(), model)


def generation(backend):
    def draw(prepare):
        pipeline = pipeline_of(prepare(small_denoiser("wan")[0]))
        pipeline.set_progress_bar_config(disable=True)
        sizes = {"height": 32, "width": 32, "num_frames": 1, "num_inference_steps": 6}
        prompt = {"prompt_embeds": torch.ones(1, 2, 4), "guidance_scale": 1.0}
        bb.optimize(pipeline, backend, targets=["transformer"])
        return pipeline(**sizes, **prompt, output_type="latent", generator=torch.manual_seed(0))[0]

    return error(draw(split), draw(lambda model: model))


def refusal(backend):
    try:
        bb.optimize(pipeline_of(split(small_denoiser("wan")[0])), backend)
    except bb.Unsupported as error:
        return str(error)
    return "none"


def cases():
    for family in ("flux", "flux2", "qwen-image", "wan", "minimax-h3"):
        yield family, step(family, "fused")
    yield "split after optimize", step("flux", "fused", is_split_first=False)
    yield "a LoRA, streamed", step("flux", "fused", has_lora=True, offload=True)
    yield "uneven tokens", uneven_tokens()
    for backend in ("fused-fp8", "fused-int8"):
        yield backend, step("flux", backend, torch.bfloat16)
    for backend in ("int8-linear", "attention:native+fused"):
        yield backend, step("flux", backend)
    yield "our cache", generation("cache:extrapolate+fused")
    yield "first-block", refusal("cache:first-block")


if __name__ == "__main__":
    torch.accelerator.device_count = lambda: 1  # diffusers divides by it
    dist.init_process_group("cpu:gloo")  # without the device, diffusers gathers sizes on a GPU
    torch.manual_seed(0)
    with torch.no_grad():
        Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(dict(cases())))
    dist.destroy_process_group()
