"""HunyuanVideo 1.5, from text to video at 480p, as diffusers' conversion script configures it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..options import VideoOptions
from .definition import T5_XXL, TINY_HEADS, TINY_T5, Draw, NamedModel, diffusers, transformers
from .qwen_vl import QWEN2_5_VL_TEXT, TINY_QWEN2_5_VL

_GLYPH_TOKENS = 256


def _embeddings(draw: Draw, config: Any, lengths: Mapping[str, int]) -> dict[str, Any]:
    """The second encoder reads only the words that a prompt has in quotes."""
    arguments = {}
    for text, length in lengths.items():
        own = arguments[f"{text}_embeds"] = draw(text, length, config.text_embed_dim)
        shape = len(own), min(length, _GLYPH_TOKENS)
        arguments[f"{text}_embeds_2"] = own.new_zeros(*shape, config.text_embed_2_dim)
        arguments[f"{text}_embeds_mask_2"] = own.new_zeros(shape)
    return arguments


def _decode_in_parts(pipeline: Any) -> None:
    pipeline.vae.enable_tiling()
    pipeline.vae.enable_slicing()  # its attention fails on a batch


def _shorten_texts(pipeline: Any) -> None:
    _decode_in_parts(pipeline)
    pipeline.tokenizer_max_length = pipeline.tokenizer_2_max_length = 64
    pipeline.vision_num_semantic_tokens = 4


HUNYUAN_VIDEO = NamedModel(
    name="hunyuan-video-1.5",
    description="HunyuanVideo 1.5, 8 B",
    options=VideoOptions,
    defaults={
        "height": 480,
        "width": 848,
        "frames": 121,
        "steps": 50,
        "guidance": 6.0,
        "repository": "hunyuanvideo-community/HunyuanVideo-1.5-480p_t2v",
    },
    spec_fields={"cpu_dtype": "bfloat16"},
    requires=("diffusers>=0.36",),
    pipeline="HunyuanVideo15Pipeline",
    components={
        "transformer": diffusers("HunyuanVideo15Transformer3DModel"),
        "vae": diffusers("AutoencoderKLHunyuanVideo15"),
        "text_encoder": transformers("Qwen2_5_VLTextModel", **QWEN2_5_VL_TEXT),
        "text_encoder_2": T5_XXL.with_config(  # ByT5, with tokens for fonts and colours
            vocab_size=1510, d_model=1472, d_ff=3584, num_layers=12, num_heads=6
        ),
        "scheduler": diffusers("FlowMatchEulerDiscreteScheduler", shift=5.0),
        "guider": diffusers("ClassifierFreeGuidance"),
    },
    prepare=_decode_in_parts,
    needs_a_prompt_for_each_sample=True,  # its num_videos_per_prompt fails above 1
    tokenizers={"tokenizer": 1000, "tokenizer_2": _GLYPH_TOKENS},
    template_tokens=5,
    mask_argument="{}_embeds_mask",
    embeddings=_embeddings,
    max_depth=54,
)

TINY = replace(
    HUNYUAN_VIDEO,
    name="hunyuan-video-1.5-tiny",
    description="HunyuanVideo 1.5 in miniature, for CPUs and tests",
    defaults={"height": 32, "width": 32, "frames": 5, "steps": 4, "guidance": 6.0},
    spec_fields={},
    components=HUNYUAN_VIDEO.with_configs(
        transformer={
            **TINY_HEADS,
            "num_refiner_layers": 1,
            "rope_axes_dim": (8, 12, 12),
            "text_embed_dim": 32,
            "text_embed_2_dim": 48,
            "image_embed_dim": 8,
        },
        vae={"block_out_channels": (8, 8, 16, 32, 64), "layers_per_block": 1},
        text_encoder=TINY_QWEN2_5_VL["text_config"] | {"num_hidden_layers": 3},
        text_encoder_2=TINY_T5,
    ),
    prepare=_shorten_texts,
    tokenizers={"tokenizer": 64, "tokenizer_2": 64},
)
