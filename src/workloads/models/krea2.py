"""Krea 2. Its transformer has the defaults of diffusers' class."""

from dataclasses import replace

from .definition import FULL_SIZE, TINY_HEADS, TINY_SIZE, TINY_VIDEO_VAE, NamedModel, diffusers
from .qwen_vl import QWEN3_VL_4B, TINY_QWEN3_VL

KREA2 = NamedModel(
    name="krea2",
    description="Krea 2, 13 B",
    defaults={**FULL_SIZE, "steps": 28, "guidance": 4.5, "repository": "krea/Krea-2-Raw"},
    spec_fields={"cpu_dtype": "bfloat16"},
    requires=("diffusers>=0.39",),
    pipeline="Krea2Pipeline",
    components={
        "transformer": diffusers("Krea2Transformer2DModel"),
        "vae": diffusers("AutoencoderKLQwenImage"),
        "text_encoder": replace(QWEN3_VL_4B, class_name="Qwen3VLModel"),
        "scheduler": diffusers(
            "FlowMatchEulerDiscreteScheduler", use_dynamic_shifting=True, max_image_seq_len=6400
        ),
    },
    tokenizers={"tokenizer": 512},
    template_tokens=5,
    mask_argument="{}_embeds_mask",
    embeddings=lambda draw, config, lengths: {
        f"{text}_embeds": draw(text, length, config.num_text_layers, config.text_hidden_dim)
        for text, length in lengths.items()
    },
    max_depth=28,
)

TINY = replace(
    KREA2,
    name="krea2-tiny",
    description="Krea 2 in miniature, for CPUs and tests",
    defaults={**TINY_SIZE, "guidance": 4.5},
    spec_fields={},
    components=KREA2.with_configs(
        transformer={
            **TINY_HEADS,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "attention_head_dim": 16,
            "axes_dims_rope": (4, 6, 6),
            "intermediate_size": 128,
            "num_text_layers": 2,
            "text_hidden_dim": 32,
            "text_num_attention_heads": 2,
            "text_num_key_value_heads": 2,
            "text_intermediate_size": 64,
            "num_layerwise_text_blocks": 1,
            "num_refiner_text_blocks": 1,
        },
        vae=TINY_VIDEO_VAE,
        text_encoder=TINY_QWEN3_VL,
    ),
    pipeline_config=lambda options: {"text_encoder_select_layers": (1, 2)},
    call={"max_sequence_length": 32},
)
