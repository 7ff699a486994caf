"""The parts that several families' blocks have in common."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.errors import Unsupported
from ...kernels.linear import Matrix, QKNorms
from ..cuda_graphs import side_by_side
from .dense import Activation, Dense
from .family import Kernels
from .stream import Stream

_FEW_ROWS = 2048
"""Up to these, 8-bit matmuls leave enough of the GPU idle for the text's to run beside them."""


class Mlp(NamedTuple):
    up: Dense
    activation: Activation
    down: Dense

    @classmethod
    def of_gelu(cls, feed_forward: Any, kernels: Kernels) -> "Mlp":
        """From diffusers' `FeedForward` with the approximate GELU."""
        up, _, down = feed_forward.net
        if getattr(up, "approximate", None) != "tanh":
            raise Unsupported("Mlp.of_gelu takes only the approximate GELU")
        return cls(kernels.dense(up.proj), "gelu", kernels.dense(down))

    def __call__(self, x: Matrix, concat_input: Tensor | None = None) -> Tensor:
        return self.down.forward_mlp(self.activation, self.up, x, concat_input)


class SelfAttention:
    """Up to its output layer. It reads `norm_q`, `norm_k` and `heads` of diffusers' attention."""

    def __init__(self, attention: Any, kernels: Kernels, qkv: Dense | None = None) -> None:
        if attention.norm_q is None or attention.norm_k is None:
            raise Unsupported("SelfAttention needs norms for queries and keys")
        self.qkv = qkv or kernels.dense(attention.to_q, attention.to_k, attention.to_v)
        self._norms = attention.norm_q, attention.norm_k
        self._attend = kernels.attention(self.qkv.width // 3 // attention.heads)

    def __call__(
        self, x: Matrix, stream: Stream, rotary: Tensor | None, mask: Tensor | None = None
    ) -> Tensor:
        qkv = self.qkv.empty(stream.tokens * stream.batch)
        self.qkv.write_qkv(x, QKNorms(*self._norms, rotary, self._attend.query_factor), qkv)
        query, key, value = qkv.chunk(3, dim=1)
        return self._attend(query, key, value, stream.batch, mask, is_scaled=True)


class ParallelBlock(NamedTuple):
    """Attention and an MLP that read one norm and share their output layer."""

    norm: Any
    attention: SelfAttention
    mlp: Mlp

    def __call__(self, hidden_states: Tensor, modulation: Tensor, rotary: Tensor | None) -> Tensor:
        stream, (shift, scale, gate) = Stream(hidden_states), modulation.chunk(3, dim=-1)
        x = stream.normed(self.norm, self.attention.qkv, self.mlp.up, scale=scale, shift=shift)
        stream.add(self.mlp(x, concat_input=self.attention(x, stream, rotary)), gate)
        return stream.result()


class _Side(NamedTuple):
    norm1: Any
    norm2: Any
    mlp: Mlp
    qkv: Dense
    norm_q: Any
    norm_k: Any
    out: Dense


class JointBlock:
    """Text and image have their own layers, and attend together. Each of its arguments that is a
    pair has the text's first."""

    def __init__(
        self,
        attention: Any,
        kernels: Kernels,
        text: tuple[Any, Any, Mlp],
        image: tuple[Any, Any, Mlp],
    ) -> None:
        """`text` and `image` are the norm before attention, the one before the MLP, and the MLP."""
        a, dense = attention, kernels.dense
        text_qkv = dense(a.add_q_proj, a.add_k_proj, a.add_v_proj)
        self._sides = (
            _Side(*text, text_qkv, a.norm_added_q, a.norm_added_k, dense(a.to_add_out)),
            _Side(*image, dense(a.to_q, a.to_k, a.to_v), a.norm_q, a.norm_k, dense(a.to_out[0])),
        )
        self._attend = kernels.attention(a.inner_dim // a.heads)

    def __call__(
        self,
        states: tuple[Tensor, Tensor],
        modulations: tuple[Tensor, ...],
        rotaries: tuple[Tensor | None, ...],
        text_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """A modulation has a shift, a scale and a gate for attention, and then for the MLP."""
        batch, tokens, _ = states[1].shape
        rows = [states[0].shape[1] * batch, tokens * batch]
        qkv = self._sides[1].qkv.empty(sum(rows))
        has_gaps = self._sides[1].qkv.operands and rows[1] <= _FEW_ROWS and qkv.is_cuda
        gpu = qkv.device if has_gaps else None
        both = zip(self._sides, states, modulations, rotaries, qkv.split(rows), strict=True)
        streams = side_by_side(partial(self._project, batch), both, gpu)

        if text_mask is not None:
            text_mask = torch.cat([text_mask, text_mask.new_ones(batch, tokens)], dim=1)
        query, key, value = qkv.chunk(3, dim=1)
        attended = self._attend(query, key, value, batch, text_mask, is_scaled=True).split(rows)
        sides = zip(self._sides, streams, modulations, attended, strict=True)
        return side_by_side(self._finish, sides, gpu)

    def _project(
        self,
        batch: int,
        side: _Side,
        states: Tensor,
        modulation: Tensor,
        rotary: Tensor | None,
        out: Tensor,
    ) -> Stream:
        stream, (shift, scale, *_) = Stream(states.expand(batch, -1, -1)), modulation.chunk(6, -1)
        x = stream.normed(side.norm1, side.qkv, scale=scale, shift=shift)
        side.qkv.write_qkv(
            x, QKNorms(side.norm_q, side.norm_k, rotary, self._attend.query_factor), out
        )
        return stream

    @staticmethod
    def _finish(side: _Side, stream: Stream, modulation: Tensor, attended: Tensor) -> Tensor:
        _, _, gate, shift, scale, mlp_gate = modulation.chunk(6, dim=-1)
        stream.add(side.out(attended), gate)
        x = stream.normed(side.norm2, side.mlp.up, scale=scale, shift=shift)
        stream.add(side.mlp(x), mlp_gate)
        return stream.result()
