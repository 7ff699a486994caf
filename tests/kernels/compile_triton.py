"""Compile, with no GPU, every plain Triton kernel that the full-width models launch. Prints JSON.

Its argument is a compute capability, such as 86. All but Hopper get only the widest models.
The models live on the meta device, and a launch stops once Triton has compiled its kernel.
"""

import json
import re
import sys
from copy import deepcopy
from functools import partial

import torch
from absent_card import compile_for, compiled
from diffusers import AutoencoderKL, AutoencoderKLWan
from diffusers.models.transformers import (
    hunyuan_transformer_2d,
    transformer_flux,
    transformer_flux2,
    transformer_krea2,
    transformer_minimax_h3,
    transformer_qwenimage,
    transformer_wan,
    transformer_z_image,
)
from peft import LoraConfig, inject_adapter_in_model

from bench_backends.backends.fused.families import (
    flux,
    flux2,
    hunyuan,
    image_vae,
    krea2,
    minimax_h3,
    qwen_image,
    video_vae,
    wan,
    z_image,
)
from bench_backends.toolkit.fused import Kernels
from bench_backends.workloads.models.definition import FLUX_VAE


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
        krea2,
        transformer_krea2.Krea2TransformerBlock(6144, 16384, 48, 12, 1e-5),
        lambda b, image, _: (empty(b, image, 6144), empty(b, 1, 6 * 6144), angles(image, 128)),
    )
    yield (
        minimax_h3,
        transformer_minimax_h3.MiniMaxH3TransformerBlock(5376, 56, 128, 14336, 2688, 1e-5, 1e-5),
        lambda b, image, _: (
            *(empty(b, image, 5376), empty(2, 2688), empty(image, dtype=torch.long)),
            angles(image, 96),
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


def widest_blocks():
    """FLUX.2-dev's, Wan 14B's, and those of other families that have kernels of their own."""
    yield (
        flux2,
        transformer_flux2.Flux2SingleTransformerBlock(6144, 48, 128),
        lambda b, image, _: (empty(b, image, 6144), empty(b, 18432), angles(image, 128)),
    )
    yield (
        wan,
        transformer_wan.WanTransformerBlock(5120, 13824, 40, cross_attn_norm=True),
        lambda b, image, text: (
            *(empty(b, image, 5120), empty(b, text, 5120), empty(b, 6, 5120)),
            angles(1, image, 1, 128),
        ),
    )
    yield from (each for each in blocks() if each[0] in (z_image, hunyuan))


def with_lora(block, rank):
    layers = [path for path, each in block.named_modules() if type(each) is torch.nn.Linear]
    return inject_adapter_in_model(LoraConfig(r=rank, target_modules=layers), deepcopy(block))


def cases(capability):
    """Each as the runs at a first shape, and at another with a LoRA of another rank."""
    for precision in ("model", "int8", "fp8")[: 2 + (capability >= 89)]:
        for family, block, inputs in blocks() if capability == 90 else widest_blocks():
            runs = []
            for rank, *shape in (32, 1, 4096, 512), (5, 3, 63 * 35, 77):
                kernels = Kernels(precision, torch.bfloat16, torch.device("meta"))
                fused = family.FAMILY.blocks[type(block)](
                    with_lora(block.bfloat16(), rank), kernels
                )
                runs.append(partial(with_and_without_loras, kernels, fused, inputs(*shape)))
            yield f"{type(block).__name__}, {precision}", runs
    decode = partial(image_vae.decode, AutoencoderKL(**FLUX_VAE.config).decoder.bfloat16())
    yield "image", [partial(decode, empty(b, 16, h, w)) for b, h, w in ((1, 128, 128), (3, 63, 35))]
    decoder = video_vae.Decoder(AutoencoderKLWan().decoder.bfloat16(), None)

    def video(batch, height, width):
        slots = [None] * 40
        for _ in range(3):
            decoder(empty(batch, 16, 1, height, width), slots)

    yield "video", [partial(video, 1, 60, 104), partial(video, 3, 33, 35)]


def with_and_without_loras(kernels, fused, inputs):
    fused(*inputs)
    with kernels.pretending(has_loras=False):
        fused(*inputs)


def kernels_of(run):
    before = set(compiled)
    run()
    return [
        {
            "name": each.name,
            "widest_load": widest_load(each.asm["ptx"]),
            "shared": each.metadata.shared,
        }
        for key, each in compiled.items()
        if key not in before
    ]


def widest_load(ptx):
    loads = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bf](\d+) ", ptx)
    copies = [int(size, 16) for size in re.findall(r"cp\.async\.c.*?, (0x\w+),", ptx)]
    return max(*(int(count or 1) * int(bits) // 8 for count, bits in loads), *copies, 0)


if __name__ == "__main__":
    capability = int(sys.argv[1])
    compile_for(capability)
    with torch.device("meta"), torch.no_grad():
        print(json.dumps({name: [*map(kernels_of, runs)] for name, runs in cases(capability)}))
