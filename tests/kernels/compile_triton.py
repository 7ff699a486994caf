"""Compile, with no GPU, every plain Triton kernel that the full-width models launch. Prints JSON.

The models live on the meta device, and a launch stops once Triton has compiled its kernel.
"""

import json
import re
from functools import partialmethod
from types import SimpleNamespace

import torch
import triton
from diffusers import AutoencoderKL, FluxTransformer2DModel, HunyuanDiT2DModel
from triton.backends.compiler import GPUTarget

from bench_backends.backends.fused.flux import Flux
from bench_backends.backends.fused.hunyuan import Hunyuan
from bench_backends.backends.fused.parts import Kernels
from bench_backends.backends.fused.vae import decode
from bench_backends.workloads.models import hunyuan as hunyuan_models
from bench_backends.workloads.models.definition import FLUX_VAE

compiled = {}


def compile_only(kernel, run, *args, **kwargs):
    binary = run(kernel, *args, **kwargs | {"warmup": True})
    compiled[binary.hash] = binary


@torch.library.impl("aten::_scaled_mm.out", "Meta")
def scaled_mm_out(*args, out, **kwargs):
    """torch has a meta kernel only for the form without `out`."""
    return out.copy_(torch._scaled_mm(*args, **kwargs))


def flux(precision):
    model = FluxTransformer2DModel(num_layers=2, num_single_layers=2).bfloat16()
    step = Flux(model, Kernels.of(precision, 128))

    def run(batch, pixels, words):
        sizes = [(batch, pixels, 64), (batch, words, 4096), (batch, 768), (batch,)]
        sizes += [(pixels, 3), (words, 3)]
        step(*(torch.empty(size, dtype=torch.bfloat16) for size in sizes))

    return lambda: run(1, 4096, 512), lambda: run(3, 63 * 35, 77)


def hunyuan(precision):
    config = hunyuan_models.DIT.components["transformer"].config | {"num_layers": 4}
    step = Hunyuan(HunyuanDiT2DModel(**config).half(), Kernels.of(precision, 88))

    def run(batch, height, width):
        sizes = [(4, height, width), (), (77, 1024), (77,), (256, 2048), (256,), (6,)]
        inputs = [torch.empty(batch, *size, dtype=torch.half) for size in sizes]
        angles = torch.empty(height * width // 4, 88)
        step(*inputs, torch.empty(batch, dtype=torch.long), (angles, angles))

    return lambda: run(2, 128, 128), lambda: run(1, 126, 70)


def vae():
    decoder = AutoencoderKL(**FLUX_VAE.config).decoder.bfloat16()

    def run(batch, height, width):
        decode(decoder, torch.empty(batch, 16, height, width, dtype=torch.bfloat16))

    return lambda: run(1, 128, 128), lambda: run(3, 63, 35)


def kernels_of(run):
    before = set(compiled)
    run()
    return [
        {"name": binary.name, "widest_load": widest_load(binary.asm["ptx"])}
        for key, binary in compiled.items()
        if key not in before
    ]


def widest_load(ptx):
    loads = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bf](\d+) ", ptx)
    copies = [int(size, 16) for size in re.findall(r"cp\.async\.c.*?, (0x\w+),", ptx)]
    return max(*(int(count or 1) * int(bits) // 8 for count, bits in loads), *copies, 0)


if __name__ == "__main__":
    hopper = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(hopper)
    triton.JITFunction.run = partialmethod(compile_only, triton.JITFunction.run)
    with torch.device("meta"), torch.no_grad():
        models = {"vae": vae()}
        for family in (flux, hunyuan):
            models |= {f"{family.__name__}-{p}": family(p) for p in ("model", "fp8", "int8")}
        print(json.dumps({name: [*map(kernels_of, runs)] for name, runs in models.items()}))
