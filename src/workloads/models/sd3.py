"""Stable Diffusion 3.5 Large."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .definition import (
    CLIP_G,
    CLIP_L,
    FLUX_VAE,
    FULL_SIZE,
    T5_XXL,
    TINY_ENCODER,
    TINY_HEADS,
    TINY_SIZE,
    TINY_T5,
    TINY_VAE,
    Draw,
    NamedModel,
    diffusers,
)

_CLIP_TOKENS = 77


def _embeddings(draw: Draw, config: Any, lengths: Mapping[str, int]) -> dict[str, Any]:
    arguments = {}
    for text, length in lengths.items():
        pooled = text.replace("prompt", "pooled_prompt")
        arguments[f"{text}_embeds"] = draw(text, _CLIP_TOKENS + length, config.joint_attention_dim)
        arguments[f"{pooled}_embeds"] = draw(pooled, config.pooled_projection_dim)
    return arguments


LARGE = NamedModel(
    name="sd3.5-large",
    description="Stable Diffusion 3.5, 8 B",
    defaults={
        **FULL_SIZE,
        "steps": 28,
        "guidance": 7.0,
        "repository": "stabilityai/stable-diffusion-3.5-large",
    },
    spec_fields={"cpu_dtype": "bfloat16"},
    pipeline="StableDiffusion3Pipeline",
    components={
        "transformer": diffusers(
            "SD3Transformer2DModel",
            num_layers=38,
            num_attention_heads=38,
            caption_projection_dim=2432,
            pos_embed_max_size=192,
            qk_norm="rms_norm",
        ),
        "vae": FLUX_VAE.with_config(scaling_factor=1.5305, shift_factor=0.0609),
        "text_encoder": replace(CLIP_L, class_name=CLIP_G.class_name).with_config(
            projection_dim=768
        ),
        "text_encoder_2": CLIP_G,
        "text_encoder_3": T5_XXL,
        "scheduler": diffusers("FlowMatchEulerDiscreteScheduler", shift=3.0),
    },
    tokenizers={"tokenizer": _CLIP_TOKENS, "tokenizer_2": _CLIP_TOKENS, "tokenizer_3": 256},
    embeddings=_embeddings,
    max_depth=38,
)

_TINY_CLIP = TINY_ENCODER | {"hidden_size": 16, "projection_dim": 16}

TINY = replace(
    LARGE,
    name="sd3.5-large-tiny",
    description="Stable Diffusion 3.5 in miniature, for CPUs and tests",
    defaults={**TINY_SIZE, "guidance": 7.0},
    spec_fields={},
    components=LARGE.with_configs(
        transformer={
            **TINY_HEADS,
            "caption_projection_dim": 64,
            "joint_attention_dim": 48,
            "pooled_projection_dim": 2 * 16,
            "sample_size": 8,
            "pos_embed_max_size": 32,
        },
        vae=TINY_VAE,
        text_encoder=_TINY_CLIP,
        text_encoder_2=_TINY_CLIP,
        text_encoder_3=TINY_T5,
    ),
    call={"max_sequence_length": 16},
)
