"""FLUX.3. Its model computes a modulation for each token, which the blocks of a list share."""

from typing import Any

from diffusers.models.transformers.transformer_flux3 import (
    Flux3ModeTransformerBlock,
    Flux3SingleTransformerBlock,
    Flux3Transformer2DModel,
)
from torch import Tensor

from ....toolkit.fused import Family, Kernels, Mlp, ParallelBlock, SelfAttention, joined, once


class ModeBlock:
    """Of the text, the image or its references alone."""

    def __init__(self, block: Any, kernels: Kernels) -> None:
        mlp = Mlp(kernels.dense(block.ff.linear_in), "swiglu", kernels.dense(block.ff.linear_out))
        attention, out = SelfAttention(block.attn, kernels), kernels.dense(block.attn.to_out[0])
        self._kernels, self._block = kernels, ParallelBlock(block.norm, attention, mlp, out)

    def __call__(
        self, hidden_states: Tensor, temb_mod: Tensor, image_rotary_emb: tuple[Tensor, Tensor]
    ) -> Tensor:
        return self._block(hidden_states, temb_mod, self._kernels.rotary(*image_rotary_emb))


class SingleBlock:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        self._block = ModeBlock(block, kernels)

    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb_mod: Tensor,
        temb_mod_context: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
    ) -> tuple[Tensor, ...]:
        states = joined(encoder_hidden_states, hidden_states)
        states = self._block(states, once(joined, temb_mod_context, temb_mod), image_rotary_emb)
        return states.tensor_split([encoder_hidden_states.shape[1]], dim=1)


FAMILY = Family(
    blocks={Flux3ModeTransformerBlock: ModeBlock, Flux3SingleTransformerBlock: SingleBlock},
    plain_models=(Flux3Transformer2DModel,),
    defers_sums=True,
)
