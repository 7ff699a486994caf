"""The parts that several families' blocks have in common."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.errors import Unsupported
from ...kernels.head_norm import Rotary
from ...kernels.linear import Matrix
from ..cuda_graphs import side_by_side
from .dense import Activation, Dense
from .family import Kernels
from .projections import SelfAttention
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


class ParallelBlock(NamedTuple):
    """Attention and an MLP that read one norm. Without `out`, they share their output layer."""

    norm: Any
    attention: SelfAttention
    mlp: Mlp
    out: Dense | None = None

    def __call__(
        self,
        hidden_states: Tensor,
        modulation: Tensor,
        rotary: Rotary | None,
        mask: Tensor | None = None,
        indices: Tensor | None = None,
    ) -> Tensor:
        stream, (shift, scale, gate) = Stream(hidden_states, indices), modulation.chunk(3, dim=-1)
        x = stream.normed(self.norm, self.attention.qkv, self.mlp.up, scale=scale, shift=shift)
        attended = self.attention(x, stream, rotary, mask)
        if self.out:
            stream.add(self.out(attended), gate, plus=self.mlp(x))
        else:
            stream.add(self.mlp(x, concat_input=attended), gate)
        return stream.result()


class _Side(NamedTuple):
    norm1: Any
    norm2: Any
    mlp: Mlp | None
    attention: SelfAttention
    out: Dense | None
    branch: Callable[..., Tensor] | None = None


class JointBlock:
    """Text and image have their own layers, and attend together. Each of its arguments that is a
    pair has the text's first."""

    def __init__(
        self,
        attention: Any,
        kernels: Kernels,
        text: tuple[Any, Any, Mlp | None],
        image: tuple[Any, Any, Mlp],
        branch: Callable[[Stream, Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        """`text` and `image` are the norm before attention, the one before the MLP, and the MLP.
        Text without an MLP has no result. `branch` gives a further update of the image, beside
        attention, from its stream, a shift and a scale."""
        a, dense = attention, kernels.dense
        text_qkv = dense(a.add_q_proj, a.add_k_proj, a.add_v_proj)
        of_text = SelfAttention(a, kernels, text_qkv, norms=(a.norm_added_q, a.norm_added_k))
        self._sides = (
            _Side(*text, of_text, dense(a.to_add_out) if text[2] else None),
            _Side(*image, SelfAttention(a, kernels), dense(a.to_out[0]), branch),
        )

    def __call__(
        self,
        states: tuple[Tensor, Tensor],
        modulations: Sequence[Tensor],
        rotaries: Sequence[Tensor | None] = (None, None),
        mask: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        """A modulation has a shift, a scale and a gate for attention, then for the MLP, and then
        for any branch. `mask` is `[batch, text tokens]`, or has four dimensions as torch's."""
        (batch, tokens, _), attention = states[1].shape, self._sides[1].attention
        rows = [states[0].shape[1] * batch, tokens * batch]
        qkv = attention.qkv.empty(sum(rows))
        has_gaps = attention.qkv.operands and rows[1] <= _FEW_ROWS and qkv.is_cuda
        gpu = qkv.device if has_gaps else None
        parts = [each.split(states[1].shape[2], dim=-1) for each in modulations]
        both = zip(self._sides, states, parts, rotaries, qkv.split(rows), strict=True)
        streams = side_by_side(partial(self._project, batch), both, gpu)

        if mask is not None and mask.dim() == 2:
            mask = torch.cat([mask, mask.new_ones(batch, tokens)], dim=1)
        query, key, value = attention.split(qkv)
        attended = attention.attend(query, key, value, batch, mask).split(rows)
        return side_by_side(
            self._finish, zip(self._sides, streams, parts, attended, strict=True), gpu
        )

    @staticmethod
    def _project(
        batch: int,
        side: _Side,
        states: Tensor,
        modulation: Sequence[Tensor],
        rotary: Tensor | None,
        out: Tensor,
    ) -> Stream:
        stream, (shift, scale, *_) = Stream(states.expand(batch, -1, -1)), modulation
        x = stream.normed(side.norm1, side.attention.qkv, scale=scale, shift=shift)
        side.attention.project(x, rotary, out)
        return stream

    @staticmethod
    def _finish(side: _Side, stream: Stream, modulation: Sequence[Tensor], attended: Tensor) -> Any:
        if side.mlp is None or side.out is None:
            return None
        _, _, gate, shift, scale, mlp_gate, *of_branch = modulation
        updates = [(side.out(attended), gate)]
        if side.branch:
            updates.append((side.branch(stream, *of_branch[:2]), of_branch[2]))
        for update in updates:
            stream.add(*update)
        x = stream.normed(side.norm2, side.mlp.up, scale=scale, shift=shift)
        stream.add(side.mlp(x), mlp_gate)
        return stream.result()


class SerialBlock(NamedTuple):
    """Attention and then an MLP, each after its own norm."""

    norm1: Any
    attention: SelfAttention
    out: Dense
    norm2: Any
    mlp: Mlp

    def __call__(
        self,
        stream: Stream,
        modulation: Sequence[Tensor | None],
        attend: Callable[[Matrix], Tensor],
    ) -> Tensor:
        """`modulation` is a shift, a scale and a gate for attention, and then for the MLP."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation
        x = stream.normed(self.norm1, self.attention.qkv, scale=scale, shift=shift)
        stream.add(self.out(attend(x)), gate)
        x = stream.normed(self.norm2, self.mlp.up, scale=mlp_scale, shift=mlp_shift)
        stream.add(self.mlp(x), mlp_gate)
        return stream.result()
