"""MiniMax-H3: text, sound and video in one sequence, each token with one of a few modulations."""

from typing import Any

import torch
from diffusers.models.transformers.transformer_minimax_h3 import (
    MiniMaxH3Transformer3DModel,
    MiniMaxH3TransformerBlock,
)
from torch import Tensor
from torch.nn import functional

from ....toolkit.fused import (
    Family,
    Kernels,
    Mlp,
    RotaryInHalves,
    SelfAttention,
    SerialBlock,
    Stream,
    once,
    rotary_table,
)


class Block:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        self._dtype, self._head_dim = kernels.dtype, block.attn.head_dim
        self._modulation = kernels.modulation(block.adaln_proj.linear)
        self._attention, (up, _, down) = SelfAttention(block.attn, kernels), block.ff.net
        out = kernels.dense(block.attn.to_out[0])
        mlp = Mlp(kernels.dense(up.proj), "swiglu, gate last", kernels.dense(down))
        self._block = SerialBlock(block.norm1, self._attention, out, block.norm2, mlp)

    def __call__(
        self,
        hidden_states: Tensor,
        temb: Tensor,
        adaln_indices: Tensor,
        rotary_emb: tuple[Tensor, Tensor],
    ) -> Tensor:
        stream = Stream(hidden_states, adaln_indices)
        rotary = once(_rotary, self._dtype, self._head_dim, *rotary_emb)
        [tables] = self._modulation(once(Tensor.to, temb, self._dtype))
        modulation = tables.reshape(-1, 6, hidden_states.shape[2]).unbind(1)
        return self._block(stream, modulation, lambda x: self._attention(x, stream, rotary))


def _rotary(dtype: torch.dtype, head_dim: int, cos: Tensor, sin: Tensor) -> RotaryInHalves:
    """It turns only some of a head's features, and has each angle twice."""
    turned = cos.shape[1]
    unturned = (0, (head_dim - turned) // 2)
    cos = functional.pad(cos[:, : turned // 2].float(), unturned, value=1)
    sin = functional.pad(sin[:, : turned // 2].float(), unturned)
    return RotaryInHalves(rotary_table(dtype, torch.complex(cos, sin)), turned, head_dim)


FAMILY = Family(
    blocks={MiniMaxH3TransformerBlock: Block},
    cuda_graphs=False,
    chains={MiniMaxH3Transformer3DModel: ("hidden_states",)},
)
