"""Qwen-Image and Qwen-Image 2.1."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..options import QwenImage21Options
from .definition import (
    FULL_SIZE,
    TINY_HEADS,
    TINY_SIZE,
    TINY_VIDEO_VAE,
    Draw,
    NamedModel,
    diffusers,
)
from .qwen_vl import QWEN2_5_VL_7B, QWEN3_VL_8B, TINY_QWEN2_5_VL, TINY_QWEN3_VL


def _embeddings(draw: Draw, config: Any, lengths: Mapping[str, int]) -> dict[str, Any]:
    arguments = {}
    for text, length in lengths.items():
        embeddings = arguments[f"{text}_embeds"] = draw(text, length, config.joint_attention_dim)
        arguments[f"{text}_embeds_mask"] = embeddings.new_ones(embeddings.shape[:2]).long()
    return arguments


QWEN_IMAGE = NamedModel(
    name="qwen-image",
    description="Qwen-Image, 20 B",
    defaults={**FULL_SIZE, "steps": 50, "guidance": 4.0, "repository": "Qwen/Qwen-Image"},
    spec_fields={"cpu_dtype": "bfloat16"},
    requires=("diffusers>=0.35",),
    pipeline="QwenImagePipeline",
    components={
        "transformer": diffusers("QwenImageTransformer2DModel"),
        "vae": diffusers("AutoencoderKLQwenImage"),
        "text_encoder": QWEN2_5_VL_7B,
        "scheduler": diffusers(
            "FlowMatchEulerDiscreteScheduler",
            use_dynamic_shifting=True,
            max_image_seq_len=8192,
            max_shift=0.9,
        ),
    },
    tokenizers={"tokenizer": 1024},
    template_tokens=5,
    embeddings=_embeddings,
    max_depth=60,
)

TINY = replace(
    QWEN_IMAGE,
    name="qwen-image-tiny",
    description="Qwen-Image in miniature, for CPUs and tests",
    defaults={**TINY_SIZE, "guidance": 4.0},
    spec_fields={},
    components=QWEN_IMAGE.with_configs(
        transformer={
            **TINY_HEADS,
            "axes_dims_rope": (8, 12, 12),
            "joint_attention_dim": 32,
        },
        vae=TINY_VIDEO_VAE,
        text_encoder=TINY_QWEN2_5_VL,
    ),
)

QWEN_IMAGE_2_1 = NamedModel(
    name="qwen-image-2.1",
    description="Qwen-Image 2.1, 7 B",
    options=QwenImage21Options,
    defaults={**FULL_SIZE, "steps": 40, "guidance": 1.0, "repository": "Qwen/Qwen-Image-2.1"},
    spec_fields={"cpu_dtype": "bfloat16"},
    requires=("diffusers>=0.41",),
    pipeline="QwenImage21Pipeline",
    components={
        "transformer": diffusers("QwenImage21Transformer2DModel"),
        "vae": diffusers("AutoencoderKLQwenImage21"),
        "text_encoder": QWEN3_VL_8B,
        "scheduler": diffusers("FlowMatchEulerDiscreteScheduler", use_dynamic_shifting=True),
    },
    tokenizers={"processor": 1024},
    template_tokens=8,
    embeddings=lambda draw, config, lengths: {
        f"{text}_embeds": draw(text, length, config.context_in_dim)
        for text, length in lengths.items()
    },
    max_depth=32,
)

TINY_2_1 = replace(
    QWEN_IMAGE_2_1,
    name="qwen-image-2.1-tiny",
    description="Qwen-Image 2.1 in miniature, for CPUs and tests",
    defaults={**TINY_SIZE, "guidance": 1.0},
    spec_fields={},
    components=QWEN_IMAGE_2_1.with_configs(
        transformer={**TINY_HEADS, "axes_dims_rope": (8, 12, 12), "context_in_dim": 32},
        vae={**TINY_VIDEO_VAE, "decoder_base_dim": 8, "dim_mult": [1] * 5},
        text_encoder=TINY_QWEN3_VL,
    ),
)
