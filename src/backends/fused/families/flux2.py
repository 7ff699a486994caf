"""FLUX.2 and its klein models. All their blocks share one modulation, which the model computes."""

from typing import Any

from diffusers import Flux2Transformer2DModel
from diffusers.models.transformers.transformer_flux2 import (
    Flux2SingleTransformerBlock,
    Flux2TransformerBlock,
)
from torch import Tensor

from ....toolkit.fused import Family, JointBlock, Kernels, Mlp, ParallelBlock, SelfAttention


class DoubleBlock:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        def mlp(layers: Any) -> Mlp:
            return Mlp(kernels.dense(layers.linear_in), "swiglu", kernels.dense(layers.linear_out))

        text = block.norm1_context, block.norm2_context, mlp(block.ff_context)
        image = block.norm1, block.norm2, mlp(block.ff)
        self._kernels, self._block = kernels, JointBlock(block.attn, kernels, text, image)

    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb_mod_img: Tensor,
        temb_mod_txt: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
    ) -> tuple[Tensor, Tensor]:
        rotary = self._kernels.rotary(*image_rotary_emb)
        rotaries = rotary.split([encoder_hidden_states.shape[1], hidden_states.shape[1]])
        states = encoder_hidden_states, hidden_states
        return self._block(states, (temb_mod_txt, temb_mod_img), rotaries)


class SingleBlock:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        attention, self._kernels = block.attn, kernels
        qkv, up = kernels.split_dense(attention.to_qkv_mlp_proj, at=[3 * attention.inner_dim])
        mlp = Mlp(up, "swiglu", kernels.dense(attention.to_out))
        self._block = ParallelBlock(block.norm, SelfAttention(attention, kernels, qkv), mlp)

    def __call__(
        self, hidden_states: Tensor, temb_mod: Tensor, image_rotary_emb: tuple[Tensor, Tensor]
    ) -> Tensor:
        return self._block(hidden_states, temb_mod, self._kernels.rotary(*image_rotary_emb))


FAMILY = Family(
    blocks={Flux2TransformerBlock: DoubleBlock, Flux2SingleTransformerBlock: SingleBlock},
    plain_models=(Flux2Transformer2DModel,),
    defers_sums=True,
)
