"""Wan 2.1 and 2.2, from text or from an image."""

from typing import Any

from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor, nn

from ....toolkit.fused import CrossAttention, Family, Kernels, Mlp, SelfAttention, Stream, to_rows

_TEXT_TOKENS = 512
"""Any before these are of the image."""


class Block:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        self._block, self._kernels = block, kernels
        self._attention = SelfAttention(block.attn1, kernels)
        self._out = kernels.dense(block.attn1.to_out[0])
        self._cross = CrossAttention(block.attn2, kernels)
        self._cross_out = kernels.dense(block.attn2.to_out[0])
        self._mlp = Mlp.of_gelu(block.ffn, kernels)

    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        rotary_emb: tuple[Tensor, Tensor],
    ) -> Tensor:
        block, stream = self._block, Stream(hidden_states)
        modulation = block.scale_shift_table + temb.float()  # for each sample, or each token
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation.unbind(-2)
        rotary = self._kernels.rotary(*rotary_emb)[0, :, 0]

        x = stream.normed(block.norm1, self._attention.qkv, scale=scale, shift=shift)
        stream.add(self._out(self._attention(x, stream, rotary)), gate)
        stream.add(self._cross_out(self._cross_attend(stream, encoder_hidden_states)))
        x = stream.normed(block.norm3, self._mlp.up, scale=mlp_scale, shift=mlp_shift)
        stream.add(self._mlp(x), mlp_gate)
        return stream.result()

    def _cross_attend(self, stream: Stream, context: Tensor) -> Tensor:
        norm = None if isinstance(self._block.norm2, nn.Identity) else self._block.norm2
        has_image = self._block.attn2.add_k_proj is not None
        parts = context.tensor_split([context.shape[1] - _TEXT_TOKENS], 1) if has_image else ()
        contexts = [to_rows(each, stream.batch) for each in parts] or [context]
        return self._cross(stream.normed(norm, self._cross.q), contexts, stream.batch)


FAMILY = Family(blocks={WanTransformerBlock: Block}, cuda_graphs=False)
