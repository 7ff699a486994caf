"""FLUX.1, with Kontext and its ControlNets."""

from typing import Any

from diffusers import FluxControlNetModel, FluxTransformer2DModel
from diffusers.models.transformers.transformer_flux import (
    FluxSingleTransformerBlock,
    FluxTransformerBlock,
)
from torch import Tensor

from ....toolkit.fused import Family, JointBlock, Kernels, Mlp, ParallelBlock, SelfAttention, joined


class DoubleBlock:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        self._kernels = kernels
        self._modulation = kernels.modulation(block.norm1_context.linear, block.norm1.linear)
        text = block.norm1_context.norm, block.norm2_context, Mlp.of_gelu(block.ff_context, kernels)
        image = block.norm1.norm, block.norm2, Mlp.of_gelu(block.ff, kernels)
        self._block = JointBlock(block.attn, kernels, text, image)

    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
    ) -> tuple[Tensor, Tensor]:
        rotary = self._kernels.rotary(*image_rotary_emb)
        rotaries = rotary.split([encoder_hidden_states.shape[1], hidden_states.shape[1]])
        return self._block((encoder_hidden_states, hidden_states), self._modulation(temb), rotaries)


class SingleBlock:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        self._kernels, self._modulation = kernels, kernels.modulation(block.norm.linear)
        mlp = Mlp(kernels.dense(block.proj_mlp), "gelu", kernels.dense(block.proj_out))
        self._block = ParallelBlock(block.norm.norm, SelfAttention(block.attn, kernels), mlp)

    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
    ) -> tuple[Tensor, ...]:
        [modulation], rotary = self._modulation(temb), self._kernels.rotary(*image_rotary_emb)
        states = self._block(joined(encoder_hidden_states, hidden_states), modulation, rotary)
        return states.tensor_split([encoder_hidden_states.shape[1]], dim=1)


FAMILY = Family(
    blocks={FluxTransformerBlock: DoubleBlock, FluxSingleTransformerBlock: SingleBlock},
    plain_models=(FluxTransformer2DModel, FluxControlNetModel),
    defers_sums=True,
)
