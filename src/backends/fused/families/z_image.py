"""Z-Image. Its blocks have a norm after each branch as well as before it."""

from typing import Any

import torch
from diffusers.models.transformers.transformer_z_image import (
    ZImageTransformer2DModel,
    ZImageTransformerBlock,
)
from torch import Tensor

from ....toolkit.fused import Family, Kernels, Mlp, SelfAttention, Stream, to_rows, to_whole_tiles


class Block:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        self._block, self._kernels, layers = block, kernels, block.feed_forward
        self._attention = SelfAttention(block.attention, kernels)
        self._out = kernels.dense(block.attention.to_out[0])
        self._mlp = Mlp(kernels.dense(layers.w1, layers.w3), "swiglu", kernels.dense(layers.w2))
        self._modulation = kernels.dense(*block.adaLN_modulation) if block.modulation else None

    def __call__(
        self,
        x: Tensor,
        freqs_cis: Tensor,
        attn_mask: Tensor | None = None,
        adaln_input: Tensor | None = None,
    ) -> Tensor:
        block, stream = self._block, Stream(x)
        scale = gate = mlp_scale = mlp_gate = None
        if self._modulation:
            assert adaln_input is not None
            modulation = self._modulation(adaln_input).unflatten(1, (2, 2, -1))
            scale, mlp_scale = modulation[:, :, 0].unbind(1)
            gate, mlp_gate = modulation[:, :, 1].tanh().unbind(1)
        rotary = to_rows(self._kernels.rotary(freqs_cis), stream.batch)

        normed = stream.normed(block.attention_norm1, self._attention.qkv, scale=scale)
        attended = self._attention(normed, stream, rotary, attn_mask)
        stream.add(self._out(attended), gate, block.attention_norm2)
        normed = stream.normed(block.ffn_norm1, self._mlp.up, scale=mlp_scale)
        stream.add(self._mlp(normed), mlp_gate, block.ffn_norm2)
        return stream.result()


def _padded(arguments: dict[str, Any]) -> dict[str, Any]:
    """Each sample's own tokens come first, so their number will do for a mask."""
    x, mask = arguments["x"], arguments.get("attn_mask")
    counts = x.new_full([len(x)], x.shape[1], dtype=torch.int32) if mask is None else mask.sum(1)
    padded = {name: to_whole_tiles(arguments[name], dim=1) for name in ("x", "freqs_cis")}
    return arguments | padded | {"attn_mask": counts.int()}


FAMILY = Family(
    blocks={ZImageTransformerBlock: Block},
    chains={ZImageTransformer2DModel: ("x",)},
    padded=_padded,
    sensitive=("adaLN_modulation",),
    obstacle=lambda model: None if model.config.qk_norm else "qk_norm = False",
)
