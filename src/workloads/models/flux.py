"""FLUX.1."""

from dataclasses import replace

from ..options import FluxOptions
from .definition import (
    CLIP_L,
    FLUX_VAE,
    FULL_SIZE,
    T5_XXL,
    TINY_ENCODER,
    TINY_SIZE,
    TINY_T5,
    TINY_VAE,
    NamedModel,
    diffusers,
)

DEV = NamedModel(
    name="flux-dev",
    description="FLUX.1-dev, 12 B",
    options=FluxOptions,
    defaults={**FULL_SIZE, "steps": 28, "repository": "black-forest-labs/FLUX.1-dev"},
    spec_fields={"cpu_dtype": "bfloat16", "default_priority": 4, "gpu_memory_gib": 40},
    pipeline="FluxPipeline",
    components={
        "transformer": diffusers(
            "FluxTransformer2DModel", num_layers=19, num_single_layers=38, guidance_embeds=True
        ),
        "vae": FLUX_VAE,
        "text_encoder": CLIP_L,
        "text_encoder_2": T5_XXL,
        "scheduler": diffusers(
            "FlowMatchEulerDiscreteScheduler", shift=3.0, use_dynamic_shifting=True
        ),
    },
    tokenizers={"tokenizer": 77, "tokenizer_2": 512},
    embeddings=lambda draw, config, lengths: {
        "prompt_embeds": draw("t5", lengths["prompt"], config.joint_attention_dim),
        "pooled_prompt_embeds": draw("clip", config.pooled_projection_dim),
    },
    max_depth=19,
    depth_config=lambda depth: {"num_layers": depth, "num_single_layers": 2 * depth},
)

SCHNELL = replace(
    DEV,
    name="flux-schnell",
    description="FLUX.1-schnell, 12 B, 4 steps",
    defaults={
        **FULL_SIZE,
        "steps": 4,
        "guidance": 0.0,
        "text_tokens": 256,
        "repository": "black-forest-labs/FLUX.1-schnell",
    },
    spec_fields={"cpu_dtype": "bfloat16"},
    components=DEV.with_configs(
        transformer={"guidance_embeds": False},
        scheduler={"shift": 1.0, "use_dynamic_shifting": False},
    ),
)

TINY = replace(
    DEV,
    name="flux-tiny",
    description="FLUX in miniature, for CPUs and tests",
    defaults={**TINY_SIZE, "text_tokens": 16},
    spec_fields={"default_priority": 0},
    components=DEV.with_configs(
        transformer={
            **DEV.depth_config(2),
            "num_attention_heads": 2,
            "attention_head_dim": 32,
            "axes_dims_rope": (8, 12, 12),
            "joint_attention_dim": 48,
            "pooled_projection_dim": 32,
        },
        vae=TINY_VAE,
        text_encoder=TINY_ENCODER,
        text_encoder_2=TINY_T5,
    ),
)
