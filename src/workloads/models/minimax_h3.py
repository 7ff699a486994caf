"""MiniMax-H3, from text to video with sound. Its models have the defaults of diffusers' classes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..options import MiniMaxOptions
from .definition import TINY_HEADS, Draw, NamedModel, diffusers
from .qwen_vl import QWEN3_VL_32B, tiny_qwen3_vl

_TEXT_TAG = 1
_SOUND_CHANNELS = 32


def _embeddings(draw: Draw, config: Any, lengths: Mapping[str, int]) -> dict[str, Any]:
    embeddings = draw("prompt", lengths["prompt"], config.text_dim)
    tags = embeddings.new_full([lengths["prompt"]], _TEXT_TAG, device="cpu").long()
    return {"prompt_embeds": embeddings, "text_token_tags": tags}


MINIMAX_H3 = NamedModel(
    name="minimax-h3",
    description="MiniMax-H3 video and sound, 33 B",
    options=MiniMaxOptions,
    defaults={
        "height": 768,
        "width": 1344,
        "frames": 124,
        "steps": 50,
        "text_encoders": False,  # with its encoder, the weights alone take 134 GiB
        "repository": "MiniMaxAI/MiniMax-H3",
    },
    spec_fields={"cpu_dtype": "bfloat16"},
    requires=("diffusers>=0.40",),
    pipeline="MiniMaxH3Blocks",
    components={
        "transformer": diffusers("MiniMaxH3Transformer3DModel"),
        "vae": diffusers("AutoencoderKLMiniMaxH3"),
        "audio_vae": diffusers(
            "AutoencoderKLMiniMaxH3Audio",
            latents_mean=[0.0] * _SOUND_CHANNELS,
            latents_std=[1.0] * _SOUND_CHANNELS,
        ),
        "text_encoder": QWEN3_VL_32B,
        "scheduler": diffusers("MiniMaxH3Scheduler", shift=12.0),
        "audio_scheduler": diffusers("MiniMaxH3Scheduler", shift=3.0),
    },
    tokenizers={"tokenizer": 8192, "processor": 8192},
    template_tokens=0,
    embeddings=_embeddings,
    max_depth=50,
)

TINY = replace(
    MINIMAX_H3,
    name="minimax-h3-tiny",
    description="MiniMax-H3 in miniature, for CPUs and tests",
    defaults={"height": 32, "width": 32, "frames": 124, "steps": 4},
    spec_fields={},
    components=MINIMAX_H3.with_configs(
        transformer={
            **TINY_HEADS,
            "hidden_size": 48,
            "ffn_dim": 96,
            "num_refiner_layers": 1,
            "text_dim": 32,
            "time_embed_hidden_dim": 48,
            "time_embed_dim": 32,
            "rope_freq_dim": 4,
        },
        vae={
            "block_out_channels": (8,) * 6,
            "layers_per_block": 1,
            "norm_num_groups": 4,
            "decoder_num_layers": 1,
            "decoder_num_attention_heads": 2,
            "decoder_attention_head_dim": 16,
        },
        audio_vae={
            "encoder_dim": 2,
            "encoder_rates": (2, 2),
            "latent_dim": 64,
            "decoder_dim": 8,
            "decoder_rates": (2, 2),
            "decoder_kernel_sizes": (4, 4),
            "resblock_kernel_sizes": (3,),
            "resblock_dilation_sizes": ((1,),),
        },
        text_encoder=tiny_qwen3_vl(layers=51),  # the pipeline reads the 50th
    ),
)
