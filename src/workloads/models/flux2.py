"""FLUX.2 klein."""

from dataclasses import replace

from .definition import FULL_SIZE, QWEN3_4B, TINY_QWEN3, TINY_SIZE, TINY_VAE, NamedModel, diffusers

KLEIN = NamedModel(
    name="flux2-klein",
    description="FLUX.2 klein, 4 B",
    defaults={
        **FULL_SIZE,
        "steps": 4,
        "guidance": 1.0,
        "repository": "black-forest-labs/FLUX.2-klein-4B",
    },
    spec_fields={"cpu_dtype": "bfloat16", "default_priority": 2, "gpu_memory_gib": 22},
    requires=("diffusers>=0.37",),
    pipeline="Flux2KleinPipeline",
    components={
        "transformer": diffusers(
            "Flux2Transformer2DModel",
            num_layers=5,
            num_single_layers=20,
            num_attention_heads=24,
            joint_attention_dim=3 * 2560,  # three layers of the encoder, side by side
            guidance_embeds=False,
        ),
        "vae": diffusers("AutoencoderKLFlux2"),
        "text_encoder": QWEN3_4B,
        "scheduler": diffusers(
            "FlowMatchEulerDiscreteScheduler", shift=3.0, use_dynamic_shifting=True
        ),
    },
    # A distilled pipeline ignores guidance. Above 1 this runs as klein-base, which is as large.
    pipeline_config=lambda options: {"is_distilled": options.guidance <= 1},
    tokenizers={"tokenizer": 512},
    embeddings=lambda draw, config, lengths: {
        f"{text}_embeds": draw(text, length, config.joint_attention_dim)
        for text, length in lengths.items()
    },
    max_depth=5,
    depth_config=lambda depth: {"num_layers": depth, "num_single_layers": 4 * depth},
)

TINY = replace(
    KLEIN,
    name="flux2-klein-tiny",
    description="FLUX.2 klein in miniature, for CPUs and tests",
    defaults={**TINY_SIZE, "guidance": 1.0},
    spec_fields={},
    components=KLEIN.with_configs(
        transformer={
            **KLEIN.depth_config(2),
            "num_attention_heads": 2,
            "attention_head_dim": 32,
            "axes_dims_rope": (8, 8, 8, 8),
            "joint_attention_dim": 3 * 32,
        },
        vae=TINY_VAE,
        text_encoder=TINY_QWEN3,
    ),
    call={"max_sequence_length": 16, "text_encoder_out_layers": [1, 2, 3]},
)
