"""Qwen-Image, with its editing models."""

from typing import Any

import torch
from diffusers.models.transformers.transformer_qwenimage import QwenImageTransformerBlock
from torch import Tensor
from torch.nn import functional

from ....toolkit.fused import Family, JointBlock, Kernels, Mlp

_TEXT_STEP = 128  # the rows of a matmul's tile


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
    text, mask = arguments.get("encoder_hidden_states"), arguments.get("encoder_hidden_states_mask")
    if text is None or arguments.get("txt_seq_lens"):
        return arguments
    mask = text.new_ones(text.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
    more = -text.shape[1] % _TEXT_STEP
    return arguments | {
        "encoder_hidden_states": functional.pad(text, (0, 0, 0, more)),
        "encoder_hidden_states_mask": functional.pad(mask, (0, more)),
    }


# The model's own forward takes its rotary embedding from a cache that may drop it, so no graph can
# hold that.
FAMILY = Family(
    blocks={QwenImageTransformerBlock: Block}, padded=_padded, sensitive=("img_mod", "txt_mod")
)
