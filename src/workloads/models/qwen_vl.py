"""Qwen's vision-language models, as text encoders.

Their vision towers never run without a picture, but take memory as they do in real use.
"""

from typing import Any

from .definition import TINY_ENCODER, Component, transformers

_TEXT = {"rms_norm_eps": 1e-6, "num_hidden_layers": 36, "num_attention_heads": 32}
QWEN2_5_VL_TEXT = _TEXT | {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "rope_theta": 1e6,
    "rope_scaling": {"rope_type": "default", "mrope_section": [16, 24, 24]},
}
_QWEN3 = _TEXT | {
    "vocab_size": 151936,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 5e6,
    "rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]},
}
_TINY_TEXT = TINY_ENCODER | {
    "num_key_value_heads": 1,
    "rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]},
    "bos_token_id": None,
    "eos_token_id": None,
}
_TINY_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}


def _towers(text: dict[str, Any], **vision: Any) -> dict[str, Any]:
    return {"text_config": text, "vision_config": vision | {"out_hidden_size": text["hidden_size"]}}


def _qwen3_vl(text: dict[str, int], **vision: Any) -> Component:
    """The larger ones have transformers' default vision tower."""
    return transformers("Qwen3VLForConditionalGeneration", **_towers(_QWEN3 | text, **vision))


def tiny_qwen3_vl(layers: int) -> dict[str, Any]:
    text = _QWEN3 | _TINY_TEXT | {"head_dim": 16, "num_hidden_layers": layers}
    return _towers(text, **_TINY_VISION, deepstack_visual_indexes=[0], num_position_embeddings=4)


QWEN2_5_VL_7B = transformers(
    "Qwen2_5_VLForConditionalGeneration",
    **_towers(QWEN2_5_VL_TEXT, hidden_size=1280, intermediate_size=3420, depth=32, num_heads=16),
)
TINY_QWEN2_5_VL = _towers(QWEN2_5_VL_TEXT | _TINY_TEXT, **_TINY_VISION)

QWEN3_VL_4B = _qwen3_vl(
    {"hidden_size": 2560, "intermediate_size": 9728},
    depth=24,
    hidden_size=1024,
    intermediate_size=4096,
    deepstack_visual_indexes=[5, 11, 17],
).with_config(tie_word_embeddings=True)
QWEN3_VL_8B = _qwen3_vl({"hidden_size": 4096, "intermediate_size": 12288})
QWEN3_VL_32B = _qwen3_vl(
    {
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_hidden_layers": 64,
        "num_attention_heads": 64,
    }
)
TINY_QWEN3_VL = tiny_qwen3_vl(layers=3)
