"""What the model families are built from."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn

from ...kernels.grouped_linear import GroupedLinear
from ...kernels.launching import side_by_side
from ...kernels.linear import Matrix, QKNorms, matmul_obstacle
from ...kernels.linear_8bit import FP8
from ...kernels.residual_norm import residual_norm
from ...toolkit.models import without_adapter
from .attention import KERNELS, Attention
from .dense import Dense, Fp8Dense, Int8Dense, free_weights

_DENSE = {"model": Dense, "fp8": Fp8Dense, "int8": Int8Dense}


class Kernels(NamedTuple):
    """A family's linear layers and attention. They are all that differs between precisions."""

    dense: type[Dense]
    attend: Attention

    @classmethod
    def of(cls, precision: str, head_dim: int) -> Self:
        return cls(_DENSE[precision], Attention(KERNELS[precision], head_dim))

    def substitutes(self, device: torch.device, dtype: torch.dtype) -> dict[str, str]:
        """Checks the Hopper kernels on the card, and says where torch's will run instead."""
        checks = {
            kernel.name: partial(self.attend.obstacle, kernel, device, dtype)
            for kernel in self.attend.kernels
        }
        checks["matmul"] = partial(matmul_obstacle, device, self.dense.operands or dtype, dtype)
        obstacles = zip(checks, side_by_side(checks.values()), strict=True)
        return {name: f"not used, since it {why}" for name, why in obstacles if why}

    def qk_norms(self, norm_q: Any, norm_k: Any, rotary: Tensor | None) -> QKNorms:
        return QKNorms(norm_q, norm_k, rotary, self.attend.query_factor)


def modulations_of(norms: Iterable[Any], dense: type[Dense]) -> GroupedLinear:
    """The linear layers of adaptive norms, which all read the timestep's embedding."""
    layers = [without_adapter(norm.linear) for norm in norms]
    grouped = GroupedLinear(layers, int8=dense.operands is not None)
    if dense.operands:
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

    def __init__(self, rows: Tensor, dense: type[Dense]) -> None:
        self._rows = rows
        self._dense = dense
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
    ) -> Matrix:
        """The input of a dense layer."""
        return self._for_dense(norm, scale=scale, shift=shift)

    def joined(self, skip: Tensor, norm: nn.LayerNorm) -> Matrix:
        """The norm of its columns and those of `skip`. The stream ends here."""
        return self._for_dense(norm, skip=skip)

    def finished(self, norm: nn.LayerNorm, modulation: Tensor) -> Tensor:
        """As in an `AdaLayerNormContinuous`, and never in 8 bits."""
        scale, shift = modulation.chunk(2, dim=1)
        rows = self._normed(norm, scale=scale, shift=shift)
        assert isinstance(rows, Tensor)
        return rows

    def _for_dense(self, norm: nn.LayerNorm, **options: Any) -> Matrix:
        return self._dense.prepared(self._normed(norm, fp8=self._dense.operands == FP8, **options))

    def _normed(self, norm: nn.LayerNorm, **options: Any) -> Matrix:
        update, gate = self._update, self._gate
        self._update = self._gate = None
        self._rows, normed = residual_norm(self._rows, norm, update=update, gate=gate, **options)
        return normed


def as_output(sample: Tensor, return_dict: bool) -> Any:
    return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)
