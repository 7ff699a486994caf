"""Attention with its projections and their norms, up to its output layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels.gate import gated
from ...kernels.head_norm import Rotary, qk_norm_rope_
from ...kernels.linear import Matrix, QKNorms
from .dense import Dense, cast_input
from .family import Kernels, once
from .stream import Stream, to_rows


class SelfAttention:
    """It reads the layers, the norms and the number of heads of diffusers' attention.

    Keys and values may have fewer heads, and the norms may be None.
    """

    def __init__(
        self,
        attention: Any,
        kernels: Kernels,
        qkv: Dense | None = None,
        *,
        norms: tuple[Any, Any] | None = None,
        gate: Any = None,
    ) -> None:
        """`gate` is a linear layer, by whose sigmoid the result is multiplied."""
        if qkv:
            self.qkv, self._widths = qkv, [qkv.width // 3] * 3
        else:
            layers = [attention.to_q, attention.to_k, attention.to_v, *filter(None, [gate])]
            self.qkv, self._widths = kernels.dense(*layers), [each.out_features for each in layers]
        self._norms = norms or (attention.norm_q, attention.norm_k)
        heads = getattr(attention, "heads", None) or attention.num_heads
        self._attend = kernels.attention(self._widths[0] // heads)
        self._is_scaled = self._norms[0] is not None

    def __call__(
        self, x: Matrix, stream: Stream, rotary: Rotary | None, mask: Tensor | None = None
    ) -> Tensor:
        qkv = self.qkv.empty(stream.tokens * stream.batch)
        query, key, value, *gate = self.split(self.project(x, rotary, qkv))
        attended = self.attend(query, key, value, stream.batch, mask)
        return gated(attended, gate[0]) if gate else attended

    def project(self, x: Matrix, rotary: Rotary | None, out: Tensor) -> Tensor:
        """Into `out`, which is some rows of `qkv.empty`."""
        factor = self._attend.query_factor if self._is_scaled else 1.0
        queries, keys, *_ = self._widths
        self.qkv.write_qkv(x, QKNorms(*self._norms, rotary, factor, (queries, keys)), out)
        return out

    def split(self, projected: Tensor) -> Sequence[Tensor]:
        """Into queries, keys, values and any gate."""
        return projected.split_with_sizes(self._widths, dim=1)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, batch: int, mask: Tensor | None = None
    ) -> Tensor:
        return self._attend(query, key, value, batch, mask, is_scaled=self._is_scaled)


class CrossAttention:
    """With added keys and values, it is the sum of two attentions, of which those come first."""

    def __init__(self, attention: Any, kernels: Kernels) -> None:
        a, dense = attention, kernels.dense
        self.q, self.kv, self._norm_q = dense(a.to_q), dense(a.to_k, a.to_v), a.norm_q
        self._sources = [(self.kv, a.norm_k)]
        if getattr(a, "add_k_proj", None) is not None:
            self._sources.insert(0, (dense(a.add_k_proj, a.add_v_proj), a.norm_added_k))
        self._attend = kernels.attention(a.inner_dim // a.heads)

    def __call__(
        self,
        x: Matrix,
        contexts: Sequence[Matrix],
        batch: int,
        rotaries: Sequence[Rotary | None] = (None, None),
        mask: Tensor | None = None,
    ) -> Tensor:
        """A context is in rows, or is a `[batch, tokens, width]` that the blocks share."""
        query, results = self.q(x), []
        qk_norm_rope_(query, self._norm_q, rotary=rotaries[0], factor=self._attend.query_factor)
        for context, (project, norm) in zip(contexts, self._sources, strict=True):
            if isinstance(context, Tensor) and context.dim() == 3:
                context = once(_as_input, context, batch, project.operands)
            key, value = project(context).chunk(2, dim=1)
            qk_norm_rope_(key, norm, rotary=rotaries[1])
            results.append(
                self._attend(query, key, value, batch, mask, is_scaled=True, has_all_keys=True)
            )
        return sum(results[1:], results[0])


def _as_input(context: Tensor, batch: int, operands: torch.dtype | None) -> Matrix:
    return cast_input(to_rows(context, batch), operands)
