"""Stable Diffusion 3 and 3.5. They have no rotary embedding, and version 3 has no QK norm."""

from typing import Any

import torch
from diffusers import SD3Transformer2DModel
from diffusers.models.attention import JointTransformerBlock
from torch import Tensor

from ....toolkit.fused import Family, JointBlock, Kernels, Mlp, SelfAttention, Stream


class Block:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        self._is_last = block.context_pre_only
        self._modulation = kernels.modulation(block.norm1_context.linear, block.norm1.linear)
        text_mlp = None if self._is_last else Mlp.of_gelu(block.ff_context, kernels)
        text = block.norm1_context.norm, block.norm2_context, text_mlp
        image = block.norm1.norm, block.norm2, Mlp.of_gelu(block.ff, kernels)
        branch = _second_attention(block, kernels) if block.use_dual_attention else None
        self._block = JointBlock(block.attn, kernels, text, image, branch)

    def __call__(
        self, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor
    ) -> tuple[Tensor | None, Tensor]:
        text, image = self._modulation(temb)
        if self._is_last:  # its text has only a scale and a shift, in that order
            text = torch.cat(text.chunk(2, dim=1)[::-1], dim=1)
        return self._block((encoder_hidden_states, hidden_states), (text, image))


def _second_attention(block: Any, kernels: Kernels) -> Any:
    """Of 3.5 Medium, among the image's tokens."""
    attention, out = SelfAttention(block.attn2, kernels), kernels.dense(block.attn2.to_out[0])

    def branch(stream: Stream, shift: Tensor, scale: Tensor) -> Tensor:
        x = stream.normed(block.norm1.norm, attention.qkv, scale=scale, shift=shift)
        return out(attention(x, stream, None))

    return branch


FAMILY = Family(
    blocks={JointTransformerBlock: Block},
    plain_models=(SD3Transformer2DModel,),
    defers_sums=True,
    detours=("block_controlnet_hidden_states", "skip_layers"),
)
