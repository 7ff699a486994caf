"""A block's residual stream."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ...core.errors import Unsupported
from ...kernels.linear import Matrix
from ...kernels.linear_8bit import FP8
from ...kernels.residual_norm import residual_norm
from .dense import Dense, cast_input


class DeferredResidual:
    """A block's last sum, left to the first norm of the next block, which saves a pass over memory.

    The block then returns room for its result. So this is only for a model's own, unchanged code,
    which hands that straight on, and it is an error if the next block does not get it.
    """

    def __init__(self) -> None:
        self.sums: dict[Tensor, tuple[Tensor, dict[str, Any]]] = {}
        self.is_open = False

    @contextmanager
    def around_block(self, is_followed: bool) -> Iterator[None]:
        waiting, self.is_open, token = set(self.sums), is_followed, _deferred.set(self)
        try:
            yield
        finally:
            _deferred.reset(token)
        if waiting & self.sums.keys():
            self.require_none_left()

    def require_none_left(self) -> None:
        if self.sums:
            raise Unsupported("the model did not hand a block's result straight to the next block")


_deferred: ContextVar[DeferredResidual | None] = ContextVar("deferred", default=None)


def to_rows(x: Tensor, batch: int) -> Tensor:
    """From `[batch, tokens, width]`. What a fused block returned is not copied."""
    return x.expand(batch, -1, -1).transpose(0, 1).flatten(0, 1)


def joined(text: Tensor, image: Tensor) -> Tensor:
    """Their tokens, one after the other. Two parts of one tensor are not copied."""
    is_alike = (len(text), text.stride()) == (len(image), image.stride())
    end = text.storage_offset() + text.shape[1] * text.stride(1)
    is_shared = text.untyped_storage() is image.untyped_storage()
    if is_alike and is_shared and end == image.storage_offset():
        return text.as_strided(
            (len(text), text.shape[1] + image.shape[1], text.shape[2]), text.stride()
        )
    return torch.cat([text.transpose(0, 1), image.transpose(0, 1)]).transpose(0, 1)


class Stream:
    """An update waits for the next norm, which adds it faster than a matmul's epilogue would.

    A gate, scale or shift is `[batch, width]`, or `[batch, tokens, width]` for one with each token.
    With `indices`, which are `[tokens]` or `[batch, tokens]`, each is a table of such rows.
    """

    def __init__(self, hidden_states: Tensor, indices: Tensor | None = None) -> None:
        self.batch, self.tokens, _ = hidden_states.shape
        self._indices = None if indices is None else indices.expand(self.batch, -1).T.flatten()
        self._rows = to_rows(hidden_states, self.batch)
        self._pending: dict[str, Any] = {}
        deferred = _deferred.get()
        for room in list(deferred.sums) if deferred else ():
            is_shared = self._rows.untyped_storage() is room.untyped_storage()
            if deferred and is_shared and self._rows.shape == room.shape:
                self._rows, self._pending = deferred.sums.pop(room)

    def add(
        self,
        update: Tensor,
        gate: Tensor | None = None,
        norm: Any = None,
        plus: Tensor | None = None,
    ) -> None:
        """`gate * norm(update + plus)`, where that is an RMSNorm."""
        self._rows = self._total()
        self._pending = {"update": update, "second_update": plus, "update_norm": norm}
        self._pending["gate"] = self._by_row(gate)

    def normed(
        self,
        norm: Any,
        *readers: Dense,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        skip: Tensor | None = None,
    ) -> Matrix:
        """`norm(x) * (1 + scale) + shift`, in the form that the layers which will read it take.

        `norm` is a LayerNorm, an RMSNorm or None. After one over the columns of `skip` too, the
        stream is at its end.
        """
        kinds = {reader.operands for reader in readers}
        operands = kinds.pop() if len(kinds) == 1 else None
        if norm is None:
            if any(each is not None for each in (scale, shift, skip)):
                raise ValueError("a scale, shift or skip needs a norm")
            return cast_input(self._total(), operands)
        pending, self._pending = self._pending, {}
        self._rows, normed = residual_norm(
            self._rows,
            norm,
            **pending,
            scale=self._by_row(scale),
            shift=self._by_row(shift),
            skip=None if skip is None else to_rows(skip, self.batch),
            indices=self._indices,
            fp8=operands == FP8,
        )
        return cast_input(normed, operands)

    def result(self) -> Tensor:
        """A `[batch, tokens, width]` view."""
        if (deferred := _deferred.get()) and deferred.is_open and self._pending:
            rows = self._rows.new_empty(self._rows.shape)
            if not rows.is_cuda:  # so that a test shows any use of it before it is filled
                rows.fill_(torch.nan)
            deferred.sums[rows] = self._rows, self._pending | {"total": rows}
        else:
            rows = self._total()
        return torch.unflatten(rows, 0, (self.tokens, self.batch)).transpose(0, 1)

    def _total(self) -> Tensor:
        if self._pending:
            self._rows, _ = residual_norm(self._rows, None, **self._pending, indices=self._indices)
            self._pending = {}
        return self._rows

    def _by_row(self, modulation: Tensor | None) -> Tensor | None:
        if modulation is None or self._indices is not None:
            return modulation
        if modulation.dim() == 2:
            return modulation.expand(self.batch, -1)
        if modulation.shape[1] == 1 or modulation.stride(1) == 0:
            return to_rows(modulation[:, :1], self.batch)
        return to_rows(modulation.expand(-1, self.tokens, -1), self.batch)
