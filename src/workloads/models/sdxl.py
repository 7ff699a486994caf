"""Stable Diffusion XL."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..options import SdxlOptions
from .definition import (
    CLIP_G,
    CLIP_L,
    FULL_SIZE,
    SDXL_VAE,
    TINY_ENCODER,
    TINY_SIZE,
    TINY_VAE,
    Draw,
    NamedModel,
    diffusers,
)

_TOKENS = 77
_TIME_IDS = 6  # two sizes and a crop's corner, which are embedded beside the pooled text


def _embeddings(draw: Draw, config: Any, lengths: Mapping[str, int]) -> dict[str, Any]:
    """With no negative prompt, the pipeline uses zeros."""
    time_width = _TIME_IDS * config.addition_time_embed_dim
    pooled_width = config.projection_class_embeddings_input_dim - time_width
    return {
        "prompt_embeds": draw("prompt", _TOKENS, config.cross_attention_dim),
        "pooled_prompt_embeds": draw("pooled", pooled_width),
    }


SDXL = NamedModel(
    name="sdxl",
    description="Stable Diffusion XL, 2.6 B",
    options=SdxlOptions,
    defaults={
        **FULL_SIZE,
        "steps": 50,
        "guidance": 5.0,
        "repository": "stabilityai/stable-diffusion-xl-base-1.0",
    },
    spec_fields={"cuda_dtype": "float16", "default_priority": 1, "gpu_memory_gib": 15},
    pipeline="StableDiffusionXLPipeline",
    components={
        "unet": diffusers(
            "UNet2DConditionModel",
            sample_size=128,
            block_out_channels=(320, 640, 1280),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            attention_head_dim=(5, 10, 20),
            transformer_layers_per_block=(1, 2, 10),
            cross_attention_dim=2048,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=1280 + _TIME_IDS * 256,
        ),
        "vae": SDXL_VAE,
        "text_encoder": CLIP_L,
        "text_encoder_2": CLIP_G,
        "scheduler": diffusers(
            "EulerDiscreteScheduler",
            beta_start=0.00085,
            beta_end=0.012,
            beta_schedule="scaled_linear",
            timestep_spacing="leading",
            steps_offset=1,
        ),
    },
    # Otherwise a generation's time would depend on whether the watermarker is installed.
    pipeline_config=lambda options: {"add_watermarker": False},
    tokenizers={"tokenizer": _TOKENS, "tokenizer_2": _TOKENS},
    embeddings=_embeddings,
    max_depth=10,
    depth_config=lambda depth: {"transformer_layers_per_block": (1, min(2, depth), depth)},
)

TINY = replace(
    SDXL,
    name="sdxl-tiny",
    description="SDXL in miniature, for CPUs and tests",
    defaults={**TINY_SIZE, "guidance": 5.0},
    components=SDXL.with_configs(
        unet={
            "sample_size": 8,
            "block_out_channels": (16, 32),
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
            "layers_per_block": 1,
            "norm_num_groups": 4,
            "attention_head_dim": 2,
            "transformer_layers_per_block": (1, 2),
            "cross_attention_dim": 2 * 32,
            "addition_time_embed_dim": 8,
            "projection_class_embeddings_input_dim": 32 + _TIME_IDS * 8,
        },
        vae=TINY_VAE,
        text_encoder=TINY_ENCODER,
        text_encoder_2=TINY_ENCODER | {"projection_dim": 32},
    ),
    depth_config=lambda depth: {"transformer_layers_per_block": (1, depth)},
)
