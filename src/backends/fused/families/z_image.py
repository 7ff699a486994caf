"""Z-Image. Its blocks have a norm after each branch as well as before it."""

from typing import Any

from diffusers.models.transformers.transformer_z_image import ZImageTransformerBlock
from torch import Tensor

from ....toolkit.fused import Family, Kernels, Mlp, SelfAttention, Stream, to_rows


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


FAMILY = Family(
    blocks={ZImageTransformerBlock: Block},
    sensitive=("adaLN_modulation",),
    obstacle=lambda model: None if model.config.qk_norm else "qk_norm = False",
)
