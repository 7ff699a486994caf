"""Qwen-Image, with its editing models."""

from typing import Any

import torch
from diffusers.models.transformers.transformer_qwenimage import (
    QwenImageTransformer2DModel,
    QwenImageTransformerBlock,
)
from torch import Tensor

from ....toolkit.fused import Family, JointBlock, Kernels, Mlp, to_whole_tiles


class Block:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        self._kernels = kernels
        self._modulation = kernels.modulation(block.txt_mod[1], block.img_mod[1])
        text = block.txt_norm1, block.txt_norm2, Mlp.of_gelu(block.txt_mlp, kernels)
        image = block.img_norm1, block.img_norm2, Mlp.of_gelu(block.img_mlp, kernels)
        self._block = JointBlock(block.attn, kernels, text, image)

    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
        encoder_hidden_states_mask: Tensor | None = None,
        modulate_index: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        text, image = self._modulation(temb)
        if modulate_index is not None:  # the pictures to edit are at a timestep of zero
            text, (noisy, clean) = text.chunk(2)[0], image[:, None].chunk(2)
            image = torch.where(modulate_index[..., None] == 0, noisy, clean)
        rotaries = tuple(map(self._kernels.rotary, reversed(image_rotary_emb)))
        states = encoder_hidden_states, hidden_states
        return self._block(states, (text, image), rotaries, encoder_hidden_states_mask)


def _padded(arguments: dict[str, Any]) -> dict[str, Any]:
    """Each prompt has a length of its own."""
    text, mask = arguments["encoder_hidden_states"], arguments.get("encoder_hidden_states_mask")
    mask = text.new_ones(text.shape[:2], dtype=torch.bool) if mask is None else mask
    of_image, of_text = arguments["image_rotary_emb"]
    return arguments | {
        "encoder_hidden_states": to_whole_tiles(text, dim=1),
        "encoder_hidden_states_mask": to_whole_tiles(mask, dim=1),
        "image_rotary_emb": (of_image, to_whole_tiles(of_text, dim=0)),
    }


# The model's own forward takes its rotary embedding from a cache that may drop it, so no graph can
# hold that.
FAMILY = Family(
    blocks={QwenImageTransformerBlock: Block},
    chains={QwenImageTransformer2DModel: ("encoder_hidden_states", "hidden_states")},
    padded=_padded,
    sensitive=("img_mod", "txt_mod"),
)
