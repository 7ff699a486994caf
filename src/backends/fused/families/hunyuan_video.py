"""HunyuanVideo 1.5. Nearly all of its 1,985 tokens of text are padding."""

from functools import partial
from typing import Any

from diffusers.models.transformers.transformer_hunyuan_video15 import (
    HunyuanVideo15Transformer3DModel,
    HunyuanVideo15TransformerBlock,
)
from torch import Tensor

from ....toolkit.fused import Family, JointBlock, Kernels, Mlp, without_masked_tokens


class Block:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        self._kernels = kernels
        self._modulation = kernels.modulation(block.norm1_context.linear, block.norm1.linear)
        text = block.norm1_context.norm, block.norm2_context, Mlp.of_gelu(block.ff_context, kernels)
        video = block.norm1.norm, block.norm2, Mlp.of_gelu(block.ff, kernels)
        self._block = JointBlock(block.attn, kernels, text, video)

    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        freqs_cis: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        states = encoder_hidden_states, hidden_states
        rotaries = None, self._kernels.rotary(*freqs_cis)
        mask = None if attention_mask is None else attention_mask.bool()
        text, video = self._block(states, self._modulation(temb), rotaries, mask)
        return video, text


FAMILY = Family(
    blocks={HunyuanVideo15TransformerBlock: Block},
    cuda_graphs=False,
    chains={HunyuanVideo15Transformer3DModel: ("hidden_states", "encoder_hidden_states")},
    trimmed=partial(without_masked_tokens, mask="attention_mask", states="encoder_hidden_states"),
    obstacle=lambda model: (
        None if model.config.qk_norm == "rms_norm" else f"qk_norm = {model.config.qk_norm!r}"
    ),
)
