"""Wan 2.1 and 2.2, from text or from an image."""

from typing import Any

from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor, nn

from ....toolkit.fused import Family, Kernels, Mlp, SelfAttention, Stream, qk_norm_rope_, to_rows

_TEXT_TOKENS = 512
"""Any before these are of the image."""


class Block:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        self._block, self._kernels, cross, dense = block, kernels, block.attn2, kernels.dense
        self._attention, self._out = (
            SelfAttention(block.attn1, kernels),
            dense(block.attn1.to_out[0]),
        )
        self._cross_q, self._cross_out = dense(cross.to_q), dense(cross.to_out[0])
        self._contexts = [(dense(cross.to_k, cross.to_v), cross.norm_k)]
        if cross.add_k_proj is not None:
            self._contexts.insert(
                0, (dense(cross.add_k_proj, cross.add_v_proj), cross.norm_added_k)
            )
        self._attend = kernels.attention(cross.inner_dim // cross.heads)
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
        query = self._cross_q(stream.normed(norm, self._cross_q))
        qk_norm_rope_(query, self._block.attn2.norm_q, factor=self._attend.query_factor)
        parts = context.tensor_split(
            [context.shape[1] - _TEXT_TOKENS] * (len(self._contexts) - 1), 1
        )
        attended = []
        for part, (project, norm_k) in zip(parts, self._contexts, strict=True):
            key, value = project(to_rows(part, stream.batch)).chunk(2, dim=1)
            qk_norm_rope_(key, norm_k)
            attended.append(
                self._attend(query, key, value, stream.batch, is_scaled=True, has_all_keys=True)
            )
        return sum(attended[1:], attended[0])


FAMILY = Family(blocks={WanTransformerBlock: Block}, cuda_graphs=False)
