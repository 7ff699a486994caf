"""Z-Image."""

from dataclasses import replace

from .definition import (
    FLUX_VAE,
    FULL_SIZE,
    QWEN3_4B,
    TINY_QWEN3,
    TINY_SIZE,
    TINY_VAE,
    NamedModel,
    diffusers,
)

TURBO = NamedModel(
    name="z-image",
    description="Z-Image-Turbo, 6 B",
    defaults={**FULL_SIZE, "steps": 8, "guidance": 0.0, "repository": "Tongyi-MAI/Z-Image-Turbo"},
    spec_fields={"cpu_dtype": "bfloat16", "default_priority": 3, "gpu_memory_gib": 28},
    requires=("diffusers>=0.36",),
    pipeline="ZImagePipeline",
    components={
        "transformer": diffusers("ZImageTransformer2DModel", axes_lens=[1536, 512, 512]),
        "vae": FLUX_VAE,
        "text_encoder": replace(QWEN3_4B, class_name="Qwen3Model"),
        "scheduler": diffusers("FlowMatchEulerDiscreteScheduler", shift=3.0),
    },
    tokenizers={"tokenizer": 512},
    template_tokens=8,
    embeddings=lambda draw, config, lengths: {
        f"{text}_embeds": draw(text, length, config.cap_feat_dim)
        for text, length in lengths.items()
    },
    max_depth=30,
    depth_config=lambda depth: {"n_layers": depth},
)

TINY = replace(
    TURBO,
    name="z-image-tiny",
    description="Z-Image in miniature, for CPUs and tests",
    defaults={**TINY_SIZE, "guidance": 0.0},
    spec_fields={},
    components=TURBO.with_configs(
        transformer={
            "dim": 96,
            "n_layers": 2,
            "n_refiner_layers": 1,
            "n_heads": 3,
            "n_kv_heads": 3,
            "axes_dims": [8, 12, 12],
            "cap_feat_dim": 32,
        },
        vae=TINY_VAE,
        text_encoder=TINY_QWEN3,
    ),
    call={"max_sequence_length": 128},
)
