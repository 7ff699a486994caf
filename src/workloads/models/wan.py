"""Wan 2.1 and 2.2, from text to video."""

from dataclasses import replace

from ..options import VideoOptions
from .definition import T5_XXL, TINY_HEADS, TINY_T5, TINY_VIDEO_VAE, NamedModel, diffusers

_TRANSFORMER_14B = diffusers("WanTransformer3DModel")

WAN_1_3B = NamedModel(
    name="wan-1.3b",
    description="Wan 2.1 text-to-video, 1.4 B",
    options=VideoOptions,
    defaults={
        "height": 480,
        "width": 832,
        "frames": 81,
        "steps": 50,
        "guidance": 5.0,
        "repository": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    },
    spec_fields={"cpu_dtype": "bfloat16"},
    pipeline="WanPipeline",
    components={
        "transformer": _TRANSFORMER_14B.with_config(
            num_attention_heads=12, ffn_dim=8960, num_layers=30
        ),
        "vae": diffusers("AutoencoderKLWan"),
        "text_encoder": replace(
            T5_XXL.with_config(vocab_size=256384), class_name="UMT5EncoderModel"
        ),
        "scheduler": diffusers(
            "UniPCMultistepScheduler",
            prediction_type="flow_prediction",
            use_flow_sigmas=True,
            flow_shift=3.0,
        ),
    },
    tokenizers={"tokenizer": 512},
    embeddings=lambda draw, config, lengths: {
        f"{text}_embeds": draw(text, length, config.text_dim) for text, length in lengths.items()
    },
    max_depth=30,
)

A14B = replace(
    WAN_1_3B,
    name="wan-a14b",
    description="Wan 2.2 text-to-video, 2 x 14 B",
    defaults={
        "height": 720,
        "width": 1280,
        "frames": 81,
        "steps": 40,
        "guidance": 4.0,
        "repository": "Wan-AI/Wan2.2-T2V-A14B-Diffusers",
    },
    components={
        **WAN_1_3B.components,
        "transformer": _TRANSFORMER_14B,
        "transformer_2": _TRANSFORMER_14B,
    },
    requires=("diffusers>=0.35",),
    pipeline_config=lambda options: {"boundary_ratio": 0.875},
    call={"guidance_scale_2": 3.0},
    max_depth=40,
)

_TINY_TRANSFORMER = {**TINY_HEADS, "ffn_dim": 128, "text_dim": 48}

TINY = replace(
    A14B,
    name="wan-tiny",
    description="Wan 2.2 in miniature, with two transformers, for CPUs and tests",
    defaults={"height": 32, "width": 32, "frames": 5, "steps": 4, "guidance": 4.0},
    spec_fields={},
    components=A14B.with_configs(
        transformer=_TINY_TRANSFORMER,
        transformer_2=_TINY_TRANSFORMER,
        vae=TINY_VIDEO_VAE,
        text_encoder=TINY_T5,
    ),
    call={**A14B.call, "max_sequence_length": 16},
)
