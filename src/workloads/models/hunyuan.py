"""HunyuanDiT, up to v1.1."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..options import HunyuanOptions
from .definition import (
    FULL_SIZE,
    SDXL_VAE,
    T5_XXL,
    TINY_ENCODER,
    TINY_SIZE,
    TINY_T5,
    TINY_VAE,
    Draw,
    NamedModel,
    diffusers,
    transformers,
)

# The pipeline pads to these lengths, whatever the model's size.
_BERT_TOKENS = 77
_T5_TOKENS = 256


def _embeddings(draw: Draw, config: Any, lengths: Mapping[str, int]) -> dict[str, Any]:
    encoders = {
        "": (_BERT_TOKENS, config.cross_attention_dim),
        "_2": (_T5_TOKENS, config.cross_attention_dim_t5),
    }
    arguments = {}
    for suffix, (tokens, width) in encoders.items():
        for text in ("prompt", "negative_prompt"):
            embeddings = draw(text + suffix, tokens, width)
            # Half of each text is padding, so that a backend that ignores the mask is wrong.
            mask = embeddings.new_zeros(embeddings.shape[:2]).long()
            mask[:, : tokens // 2] = 1
            arguments[f"{text}_embeds{suffix}"] = embeddings
            arguments[f"{text}_attention_mask{suffix}"] = mask
    return arguments


DIT = NamedModel(
    name="hunyuan-dit",
    description="HunyuanDiT v1.1, 1.5 B",
    options=HunyuanOptions,
    defaults={**FULL_SIZE, "steps": 50, "repository": "Tencent-Hunyuan/HunyuanDiT-v1.1-Diffusers"},
    spec_fields={"cuda_dtype": "float16"},
    pipeline="HunyuanDiTPipeline",
    components={
        "transformer": diffusers(
            "HunyuanDiT2DModel",
            in_channels=4,
            patch_size=2,
            sample_size=128,
            num_layers=40,
            num_attention_heads=16,
            attention_head_dim=88,
            hidden_size=1408,
            mlp_ratio=4.3637,
        ),
        "vae": SDXL_VAE,
        "text_encoder": transformers(
            "BertModel",
            vocab_size=47020,
            hidden_size=1024,
            intermediate_size=4096,
            num_hidden_layers=24,
            num_attention_heads=16,
        ),
        "text_encoder_2": T5_XXL.with_config(
            vocab_size=250112, d_model=2048, d_ff=5120, num_heads=32
        ),
        "scheduler": diffusers(
            "DDPMScheduler",
            beta_start=0.00085,
            beta_end=0.03,
            beta_schedule="scaled_linear",
            prediction_type="v_prediction",
            clip_sample=False,
            steps_offset=1,
        ),
    },
    pipeline_config=lambda options: {
        "safety_checker": None,
        "feature_extractor": None,
        "requires_safety_checker": False,
    },
    tokenizers={"tokenizer": _BERT_TOKENS, "tokenizer_2": _T5_TOKENS},
    embeddings=_embeddings,
    max_depth=40,
)

TINY = replace(
    DIT,
    name="hunyuan-dit-tiny",
    description="HunyuanDiT in miniature, for CPUs and tests",
    defaults=TINY_SIZE,
    components=DIT.with_configs(
        transformer={
            "num_layers": 6,
            "num_attention_heads": 2,
            "attention_head_dim": 24,
            "hidden_size": 48,
            "mlp_ratio": 4.0,
            "cross_attention_dim": 32,
            "cross_attention_dim_t5": 40,
            "pooled_projection_dim": 16,
        },
        vae=TINY_VAE,
        text_encoder=TINY_ENCODER,
        text_encoder_2=TINY_T5 | {"d_model": 40, "d_ff": 80},
    ),
)
