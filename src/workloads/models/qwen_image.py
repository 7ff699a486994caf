"""Qwen-Image."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .definition import (
    FULL_SIZE,
    TINY_ENCODER,
    TINY_SIZE,
    TINY_VIDEO_VAE,
    Draw,
    NamedModel,
    diffusers,
    transformers,
)

_LANGUAGE_MODEL = {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_scaling": {"rope_type": "default", "mrope_section": [16, 24, 24]},
}
# It never runs without a picture, but it takes memory as it does in real use.
_VISION_MODEL = {
    "hidden_size": 1280,
    "intermediate_size": 3420,
    "depth": 32,
    "num_heads": 16,
    "out_hidden_size": 3584,
}


def _embeddings(draw: Draw, config: Any, lengths: Mapping[str, int]) -> dict[str, Any]:
    arguments = {}
    for text, length in lengths.items():
        embeddings = arguments[f"{text}_embeds"] = draw(text, length, config.joint_attention_dim)
        arguments[f"{text}_embeds_mask"] = embeddings.new_ones(embeddings.shape[:2]).long()
    return arguments


QWEN_IMAGE = NamedModel(
    name="qwen-image",
    description="Qwen-Image, 20 B parameters",
    defaults={**FULL_SIZE, "steps": 50, "guidance": 4.0, "repository": "Qwen/Qwen-Image"},
    spec_fields={"cpu_dtype": "bfloat16"},
    requires=("diffusers>=0.35",),
    pipeline="QwenImagePipeline",
    components={
        "transformer": diffusers("QwenImageTransformer2DModel"),
        "vae": diffusers("AutoencoderKLQwenImage"),
        "text_encoder": transformers(
            "Qwen2_5_VLForConditionalGeneration",
            text_config=_LANGUAGE_MODEL,
            vision_config=_VISION_MODEL,
        ),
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
            "num_layers": 2,
            "num_attention_heads": 2,
            "attention_head_dim": 32,
            "axes_dims_rope": (8, 12, 12),
            "joint_attention_dim": 32,
        },
        vae=TINY_VIDEO_VAE,
        text_encoder={
            "text_config": {
                **_LANGUAGE_MODEL,
                **TINY_ENCODER,
                "num_key_value_heads": 1,
                "rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]},
                "bos_token_id": None,
                "eos_token_id": None,
            },
            "vision_config": {
                "hidden_size": 16,
                "intermediate_size": 16,
                "depth": 1,
                "num_heads": 2,
                "out_hidden_size": 32,
            },
        },
    ),
)
