"""FLUX.3 klein. Its transformer has the defaults of diffusers' class."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .definition import FULL_SIZE, TINY_HEADS, TINY_SIZE, TINY_VAE, Draw, NamedModel, diffusers
from .qwen_vl import QWEN3_VL_4B, TINY_QWEN3_VL

_TOKEN_MULTIPLE = 80


def _embeddings(draw: Draw, config: Any, lengths: Mapping[str, int]) -> dict[str, Any]:
    return {
        f"{text}_embeds": draw(text, length + -length % _TOKEN_MULTIPLE, config.joint_attention_dim)
        for text, length in lengths.items()
    }


FLUX3 = NamedModel(
    name="flux3",
    description="FLUX.3 klein base, 5.5 B",
    defaults={
        **FULL_SIZE,
        "steps": 50,
        "guidance": 3.5,
        "repository": "black-forest-labs/flux-3-image-klein-base",
    },
    spec_fields={"cpu_dtype": "bfloat16"},
    requires=("diffusers>=0.42",),
    pipeline="Flux3AutoBlocks",
    left_out_blocks=("prompt_upsampler",),
    components={
        "transformer": diffusers("Flux3Transformer2DModel"),
        "vae": diffusers("AutoencoderKLFlux2"),
        "text_encoder": QWEN3_VL_4B,
        "scheduler": diffusers("FlowMatchEulerDiscreteScheduler", shift=6.93),
    },
    tokenizers={"tokenizer": 8192},
    template_tokens=8,
    embeddings=_embeddings,
    max_depth=28,
    depth_config=lambda depth: {"num_layers": -(-5 * depth // 28), "num_single_layers": depth},
)

TINY = replace(
    FLUX3,
    name="flux3-tiny",
    description="FLUX.3 in miniature, for CPUs and tests",
    defaults={**TINY_SIZE, "guidance": 3.5},
    spec_fields={},
    components=FLUX3.with_configs(
        transformer={
            **TINY_HEADS,
            **FLUX3.depth_config(2),
            "axes_dims_rope": (8, 8, 8, 8),
            "joint_attention_dim": 2 * 32,
        },
        vae=TINY_VAE,
        text_encoder=TINY_QWEN3_VL,
    ),
    call={"text_encoder_out_layers": [1, 2]},
)
