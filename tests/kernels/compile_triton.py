"""Compile, with no GPU, every plain Triton kernel that the full-width models launch. Prints JSON.

The models live on the meta device, and a launch stops once Triton has compiled its kernel.
"""

import json
import re
from functools import partial, partialmethod
from types import SimpleNamespace

import torch
import triton
from diffusers import AutoencoderKL, AutoencoderKLWan
from diffusers.models.transformers import (
    hunyuan_transformer_2d,
    transformer_flux,
    transformer_flux2,
    transformer_qwenimage,
    transformer_wan,
    transformer_z_image,
)
from triton.backends.compiler import GPUTarget

from bench_backends.backends.fused.families import (
    flux,
    flux2,
    hunyuan,
    image_vae,
    qwen_image,
    video_vae,
    wan,
    z_image,
)
from bench_backends.toolkit.fused import Kernels
from bench_backends.workloads.models.definition import FLUX_VAE

compiled = {}


def compile_only(kernel, run, *args, **kwargs):
    binary = run(kernel, *args, **kwargs | {"warmup": True})
    compiled[binary.hash] = binary


@torch.library.impl("aten::_scaled_mm.out", "Meta")
def scaled_mm_out(*args, out, **kwargs):
    """torch has a meta kernel only for the form without `out`."""
    return out.copy_(torch._scaled_mm(*args, **kwargs))


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def angles(*shape):
    return (empty(*shape, dtype=torch.float32),) * 2


def complex_angles(*shape):
    return empty(*shape, 64, dtype=torch.complex64)


def blocks():
    """Each with its family, and its arguments for a batch, image tokens and text tokens."""

    def joint(b, image, text):
        return (
            empty(b, image, 3072),
            empty(b, text, 3072),
            empty(b, 3072),
            angles(image + text, 128),
        )

    for block in (
        transformer_flux.FluxTransformerBlock,
        transformer_flux.FluxSingleTransformerBlock,
    ):
        yield flux, block(3072, 24, 128), joint
    yield (
        flux2,
        transformer_flux2.Flux2SingleTransformerBlock(3072, 24, 128),
        lambda b, image, _: (empty(b, image, 3072), empty(b, 9216), angles(image, 128)),
    )
    yield (
        qwen_image,
        transformer_qwenimage.QwenImageTransformerBlock(3072, 24, 128),
        lambda b, *sizes: (*joint(b, *sizes)[:3], tuple(map(complex_angles, sizes))),
    )
    yield (
        z_image,
        transformer_z_image.ZImageTransformerBlock(0, 3840, 30, 30, 1e-5, True),
        lambda b, image, _: (empty(b, image, 3840), complex_angles(b, image), None, empty(b, 256)),
    )
    yield (
        wan,
        transformer_wan.WanTransformerBlock(1536, 8960, 12, cross_attn_norm=True),
        lambda b, image, text: (
            *(empty(b, image, 1536), empty(b, text, 1536), empty(b, 6, 1536)),
            angles(1, image, 1, 128),
        ),
    )
    yield (
        hunyuan,
        hunyuan_transformer_2d.HunyuanDiTBlock(
            1408, 16, ff_inner_dim=6144, activation_fn="gelu-approximate", skip=True
        ),
        lambda b, image, text: (
            *(empty(b, image, 1408), empty(b, text, 1024), empty(b, 1408)),
            *(angles(image, 88), empty(b, image, 1408)),
        ),
    )


def cases():
    """Each as the runs at a first shape and at another."""
    for precision in ("model", "fp8", "int8"):
        for family, block, inputs in blocks():
            kernels = Kernels(precision, torch.bfloat16)
            fused = family.FAMILY.blocks[type(block)](block.bfloat16(), kernels)
            shapes = (1, 4096, 512), (3, 63 * 35, 77)
            yield (
                f"{type(block).__name__}, {precision}",
                [partial(fused, *inputs(*s)) for s in shapes],
            )
    decode = partial(image_vae.decode, AutoencoderKL(**FLUX_VAE.config).decoder.bfloat16())
    yield "image", [partial(decode, empty(b, 16, h, w)) for b, h, w in ((1, 128, 128), (3, 63, 35))]
    decoder = video_vae.Decoder(AutoencoderKLWan().decoder.bfloat16(), None)

    def video(batch, height, width):
        slots = [None] * 40
        for _ in range(3):
            decoder(empty(batch, 16, 1, height, width), slots)

    yield "video", [partial(video, 1, 60, 104), partial(video, 3, 33, 35)]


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
        print(json.dumps({name: [*map(kernels_of, runs)] for name, runs in cases()}))
