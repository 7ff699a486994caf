"""Krea 2: grouped queries, a gate on attention, and norms whose gain is their weight plus one."""

from functools import partial
from typing import Any, NamedTuple

import torch
from diffusers.models.transformers.transformer_krea2 import (
    Krea2Transformer2DModel,
    Krea2TransformerBlock,
)
from torch import Tensor

from ....toolkit.fused import (
    Family,
    Kernels,
    Mlp,
    SelfAttention,
    SerialBlock,
    Stream,
    once,
    to_whole_tiles,
    without_masked_tokens,
)


class _Norm(NamedTuple):
    own: Any

    @property
    def weight(self) -> Tensor:
        return once(_plus_one, self.own.weight)

    @property
    def eps(self) -> float:
        return float(self.own.eps)


class Block:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        self._own, self._kernels, attn, ff = block, kernels, block.attn, block.ff
        norms = _Norm(attn.norm_q), _Norm(attn.norm_k)
        self._attention = SelfAttention(attn, kernels, norms=norms, gate=attn.to_gate)
        out = kernels.dense(attn.to_out[0])
        mlp = Mlp(kernels.dense(ff.gate, ff.up), "swiglu", kernels.dense(ff.down))
        self._block = SerialBlock(_Norm(block.norm1), self._attention, out, _Norm(block.norm2), mlp)

    def __call__(
        self,
        hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        stream, rotary = Stream(hidden_states), self._kernels.rotary(*image_rotary_emb)
        modulation = temb.unflatten(-1, (6, -1)) + self._own.scale_shift_table
        scale, shift, gate, mlp_scale, mlp_shift, mlp_gate = modulation.unbind(-2)
        return self._block(
            stream,
            (shift, scale, gate, mlp_shift, mlp_scale, mlp_gate),
            lambda x: self._attention(x, stream, rotary, attention_mask),
        )


def _plus_one(weight: Tensor) -> Tensor:
    return weight.float() + 1


def _padded(arguments: dict[str, Any]) -> dict[str, Any]:
    """Without its padding, each prompt has a length of its own."""
    x, mask = arguments["hidden_states"], arguments.get("attention_mask")
    if mask is not None and mask.dtype != torch.bool:
        return arguments
    counts = x.new_full([len(x)], x.shape[1], dtype=torch.int32)
    return arguments | {
        "hidden_states": to_whole_tiles(x, dim=1),
        "image_rotary_emb": tuple(
            to_whole_tiles(each, 0) for each in arguments["image_rotary_emb"]
        ),
        "attention_mask": counts if mask is None else to_whole_tiles(mask, dim=3),
    }


FAMILY = Family(
    blocks={Krea2TransformerBlock: Block},
    chains={Krea2Transformer2DModel: ("hidden_states",)},
    trimmed=partial(
        without_masked_tokens,
        mask="attention_mask",
        states="hidden_states",
        rotary="image_rotary_emb",
    ),
    padded=_padded,
)
