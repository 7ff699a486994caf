"""What the model families are built from."""

from collections.abc import Iterable
from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn
from torch.nn import functional

from ...kernels.attention import fast_attention, is_faster, obstacle_on
from ...kernels.grouped_linear import GroupedLinear
from ...kernels.head_norm import Rotary, normalise_heads_
from ...kernels.linear_8bit import Quantised
from ...kernels.residual_norm import residual_norm
from ...toolkit.models import without_adapter
from .dense import Dense, Fp8Dense, free_weights


def dense_type(fp8: bool) -> type[Dense]:
    return Fp8Dense if fp8 else Dense


def modulations_of(norms: Iterable[Any], fp8: bool) -> GroupedLinear:
    """The linear layers of adaptive norms, which all read the timestep's embedding."""
    layers = [without_adapter(norm.linear) for norm in norms]
    grouped = GroupedLinear(layers, int8=fp8)
    if fp8:
        free_weights(layers)
    return grouped


def to_rows(x: Tensor, batch: int) -> Tensor:
    """From `[batch, tokens, width]`."""
    return x.transpose(0, 1).reshape(x.shape[1] * batch, x.shape[2])


def by_token(rows: Tensor, batch: int) -> Tensor:
    """A `[tokens, batch, width]` view."""
    return torch.unflatten(rows, 0, (-1, batch))


class Stream:
    """A residual stream. An update waits for the next norm, whose kernel adds it on the way."""

    def __init__(self, rows: Tensor, fp8: bool) -> None:
        self._rows = rows
        self._fp8 = fp8
        self._update: Tensor | None = None
        self._gate: Tensor | None = None

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, update: Tensor, gate: Tensor | None = None) -> None:
        self._rows, self._update, self._gate = self.total(), update, gate

    def total(self) -> Tensor:
        if self._update is None:
            return self._rows
        if self._gate is None:
            return self._rows + self._update
        rows, update = (by_token(each, len(self._gate)) for each in (self._rows, self._update))
        return torch.addcmul(rows, self._gate, update).flatten(0, 1)

    def normed(
        self, norm: nn.LayerNorm, scale: Tensor | None = None, shift: Tensor | None = None
    ) -> Tensor | Quantised:
        """The input of a dense layer."""
        return self._normed(norm, scale=scale, shift=shift, fp8=self._fp8)

    def joined(self, skip: Tensor, norm: nn.LayerNorm) -> Tensor | Quantised:
        """The norm of its columns and those of `skip`. The stream ends here."""
        return self._normed(norm, skip=skip, fp8=self._fp8)

    def finished(self, norm: nn.LayerNorm, modulation: Tensor) -> Tensor:
        """As in an `AdaLayerNormContinuous`, and never in fp8."""
        scale, shift = modulation.chunk(2, dim=1)
        rows = self._normed(norm, scale=scale, shift=shift)
        assert isinstance(rows, Tensor)
        return rows

    def _normed(self, norm: nn.LayerNorm, **options: Any) -> Tensor | Quantised:
        update, gate = self._update, self._gate
        self._update = self._gate = None
        self._rows, normed = residual_norm(self._rows, norm, update=update, gate=gate, **options)
        return normed


def normalise_qk_(qkv: Tensor, norm_q: Any, norm_k: Any, rotary: Rotary | None) -> None:
    normalise_heads_(qkv[..., : qkv.shape[2] // 3 * 2], norm_q, norm_k, rotary=rotary)


def self_attend(qkv: Tensor, heads: int) -> Tensor:
    query, key, value = qkv.chunk(3, dim=2)
    return attend(query, key, value, heads)


def attention_obstacle(device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    """Why `attend` would use torch's kernel at any length."""
    return obstacle_on(device, head_dim) if dtype == torch.bfloat16 else "needs bfloat16"


def attend(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    """From `[tokens, batch, width]` views, which are read where they lie, to rows."""
    q, k, v = (x.unflatten(2, (heads, -1)).permute(1, 2, 0, 3) for x in (query, key, value))
    if is_faster(q, k) and not attention_obstacle(q.device, q.dtype, q.shape[3]):
        attended: Tensor = fast_attention(q, k, v, q.shape[3] ** -0.5)
    else:
        attended = functional.scaled_dot_product_attention(q, k, v)
    return attended.permute(2, 0, 1, 3).reshape(-1, query.shape[2])


def as_output(sample: Tensor, return_dict: bool) -> Any:
    return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)
