"""FLUX.3. The blocks of a list share a modulation, which the model computes for each token."""

from typing import Any

import torch
from diffusers.models.transformers.transformer_flux3 import (
    Flux3ModeTransformerBlock,
    Flux3Modulation,
    Flux3SingleTransformerBlock,
    Flux3Transformer2DModel,
)
from torch import Tensor

from ....toolkit.fused import (
    Family,
    Kernels,
    Mlp,
    ParallelBlock,
    SelfAttention,
    is_stock_step,
    joined,
    once,
)


class Modulation:
    def __init__(self, layer: Any, kernels: Kernels) -> None:
        self._linear = kernels.dense(layer.linear)

    def __call__(self, temb: Tensor) -> Tensor:
        own = temb[:, :1] if is_stock_step() else temb  # the model repeats it for each token
        rows = self._linear(own.flatten(0, 1))
        return rows.view(*own.shape[:2], -1).expand(-1, temb.shape[1], -1)


class ModeBlock:
    """Of the text, the image or its references alone."""

    def __init__(self, block: Any, kernels: Kernels) -> None:
        self._kernels, self._block = kernels, _parallel(block, kernels)

    def __call__(
        self, hidden_states: Tensor, temb_mod: Tensor, image_rotary_emb: tuple[Tensor, Tensor]
    ) -> Tensor:
        return self._block(hidden_states, temb_mod, self._kernels.rotary(*image_rotary_emb))


class SingleBlock:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        self._kernels, self._block = kernels, _parallel(block, kernels)

    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb_mod: Tensor,
        temb_mod_context: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
    ) -> tuple[Tensor, ...]:
        modulation, indices = once(_of_all_tokens, temb_mod_context, temb_mod)
        states = joined(encoder_hidden_states, hidden_states)
        rotary = self._kernels.rotary(*image_rotary_emb)
        states = self._block(states, modulation, rotary, indices=indices)
        return states.tensor_split([encoder_hidden_states.shape[1]], dim=1)


def _parallel(block: Any, kernels: Kernels) -> ParallelBlock:
    mlp = Mlp(kernels.dense(block.ff.linear_in), "swiglu", kernels.dense(block.ff.linear_out))
    attention, out = SelfAttention(block.attn, kernels), kernels.dense(block.attn.to_out[0])
    return ParallelBlock(block.norm, attention, mlp, out)


def _of_all_tokens(text: Tensor, image: Tensor) -> tuple[Tensor, Tensor | None]:
    """As a table with indices, if both only repeat a row for each sample."""
    if text.stride(1) or image.stride(1):
        return joined(text, image), None
    rows = torch.arange(2 * len(text), device=text.device).view(2, 1, -1)
    indices = torch.cat([rows[0].expand(text.shape[1], -1), rows[1].expand(image.shape[1], -1)])
    return torch.cat([text[:, 0], image[:, 0]]), indices.T


FAMILY = Family(
    blocks={
        Flux3Modulation: Modulation,
        Flux3ModeTransformerBlock: ModeBlock,
        Flux3SingleTransformerBlock: SingleBlock,
    },
    plain_models=(Flux3Transformer2DModel,),
    defers_sums=True,
    sensitive=("early_stream_modulations", "single_stream_modulations"),
)
