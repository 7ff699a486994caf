"""LTX-2, from text to video with sound, as diffusers' conversion script configures version 2.0."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..options import Ltx2Options
from .definition import TINY_ENCODER, TINY_HEADS, Draw, NamedModel, diffusers, transformers

_GEMMA_3_12B = {
    "vocab_size": 262208,
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "sliding_window": 1024,
}
_VISION_TOWER = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 896,
    "patch_size": 14,
    "vision_use_head": False,
}
_ONLY_GUIDANCE = {
    # The pipeline's defaults add two calls to a step, for kinds of guidance of later models.
    "stg_scale": 0.0,
    "audio_stg_scale": 0.0,
    "modality_scale": 1.0,
    "audio_modality_scale": 1.0,
    "audio_guidance_scale": 0.0,  # which stands for the video's
    "use_cross_timestep": False,
}


def _embeddings(draw: Draw, config: Any, lengths: Mapping[str, int]) -> dict[str, Any]:
    """The connectors read every layer of the encoder."""
    width = config.caption_channels
    layers = 1 + (_GEMMA_3_12B if width == 3840 else TINY_ENCODER)["num_hidden_layers"]
    return {f"{text}_embeds": draw(text, size, layers * width) for text, size in lengths.items()}


LTX2 = NamedModel(
    name="ltx2",
    description="LTX-2 video and sound, 19 B",
    options=Ltx2Options,
    defaults={
        "height": 512,
        "width": 768,
        "frames": 121,
        "steps": 30,
        "guidance": 3.0,
        "repository": "Lightricks/LTX-2",
    },
    spec_fields={"cpu_dtype": "bfloat16"},
    requires=("diffusers>=0.43",),
    pipeline="LTX2Pipeline",
    components={
        "transformer": diffusers("LTX2VideoTransformer3DModel", rope_type="split"),
        "vae": diffusers(
            "AutoencoderKLLTX2Video",
            decoder_causal=False,
            spatial_compression_ratio=32,
            temporal_compression_ratio=8,
        ),
        "audio_vae": diffusers("AutoencoderKLLTX2Audio"),
        "vocoder": diffusers("LTX2Vocoder"),
        "connectors": diffusers("LTX2TextConnectors", rope_type="split"),
        "text_encoder": transformers(
            "Gemma3ForConditionalGeneration", text_config=_GEMMA_3_12B, vision_config=_VISION_TOWER
        ),
        "scheduler": diffusers(
            "FlowMatchEulerDiscreteScheduler",
            use_dynamic_shifting=True,
            base_image_seq_len=1024,
            base_shift=0.95,
            max_shift=2.05,
        ),
    },
    call=_ONLY_GUIDANCE,
    tokenizers={"tokenizer": 1024},
    template_tokens=1,
    mask_argument="{}_attention_mask",
    pads_on_the_left=True,
    embeddings=_embeddings,
    max_depth=48,
)

TINY = replace(
    LTX2,
    name="ltx2-tiny",
    description="LTX-2 in miniature, for CPUs and tests",
    defaults={"height": 64, "width": 64, "frames": 9, "steps": 4, "guidance": 3.0},
    spec_fields={},
    components=LTX2.with_configs(
        transformer={
            **TINY_HEADS,
            "cross_attention_dim": 64,
            "audio_num_attention_heads": 2,
            "audio_attention_head_dim": 16,
            "audio_cross_attention_dim": 32,
            "caption_channels": 32,
        },
        vae={
            "block_out_channels": (8, 16, 32, 64),
            "decoder_block_out_channels": (16, 32, 64),
            "layers_per_block": (1,) * 5,
            "decoder_layers_per_block": (1,) * 4,
        },
        audio_vae={"ch_mult": (1, 1, 1), "num_res_blocks": 1},
        vocoder={"hidden_channels": 64, "resnet_kernel_sizes": [3], "resnet_dilations": [[1]]},
        connectors={
            "caption_channels": 32,
            "text_proj_in_factor": 3,
            **{
                f"{stream}_connector_{name}": value
                for stream in ("video", "audio")
                for name, value in (
                    TINY_HEADS
                    | {"attention_head_dim": 16, "num_layers": 1, "num_learnable_registers": 8}
                ).items()
            },
        },
        text_encoder={
            "text_config": TINY_ENCODER | {"num_key_value_heads": 1, "head_dim": 16},
            "vision_config": _VISION_TOWER
            | {
                "hidden_size": 16,
                "intermediate_size": 16,
                "num_hidden_layers": 1,
                "image_size": 224,
            },
        },
    ),
    call={**_ONLY_GUIDANCE, "max_sequence_length": 24},
)
