"""Chroma: FLUX.1's blocks, with a modulation that the model computes and a mask."""

from collections.abc import Callable
from typing import Any

from diffusers.models.transformers.transformer_chroma import (
    ChromaSingleTransformerBlock,
    ChromaTransformerBlock,
)
from torch import Tensor

from ....toolkit.fused import Family, JointBlock, Kernels, Mlp, ParallelBlock, SelfAttention, once


def double_block(block: Any, kernels: Kernels) -> Callable[..., Any]:
    text = block.norm1_context.norm, block.norm2_context, Mlp.of_gelu(block.ff_context, kernels)
    image = block.norm1.norm, block.norm2, Mlp.of_gelu(block.ff, kernels)
    fused = JointBlock(block.attn, kernels, text, image)

    def forward(
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        states = encoder_hidden_states, hidden_states
        rotaries = kernels.rotary(*image_rotary_emb).split([each.shape[1] for each in states])
        of_image, of_text = temb.flatten(1).chunk(2, dim=1)
        return fused(states, (of_text, of_image), rotaries, once(_of_pairs, attention_mask))

    return forward


def single_block(block: Any, kernels: Kernels) -> Callable[..., Any]:
    mlp = Mlp(kernels.dense(block.proj_mlp), "gelu", kernels.dense(block.proj_out))
    fused = ParallelBlock(block.norm.norm, SelfAttention(block.attn, kernels), mlp)

    def forward(
        hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        rotary, mask = kernels.rotary(*image_rotary_emb), once(_of_pairs, attention_mask)
        return fused(hidden_states, temb.flatten(1), rotary, mask)

    return forward


def _of_pairs(mask: Tensor | None) -> Tensor | None:
    """The pipeline's is of floats, which torch adds to the logits. It leaves no key out."""
    return None if mask is None else mask[:, None, None, :] * mask[:, None, :, None]


FAMILY = Family(
    blocks={ChromaTransformerBlock: double_block, ChromaSingleTransformerBlock: single_block}
)
