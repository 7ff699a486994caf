"""Fewer tokens where they are masked, and more where that saves a new CUDA graph."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_TILE_ROWS = 128


class Trimmed(NamedTuple):
    arguments: dict[str, Any]
    kept: dict[str, Tensor]
    """By argument, the numbers of the tokens that are left. The others go round the blocks."""


def without_masked_tokens(
    arguments: dict[str, Any], *, mask: str, states: str, rotary: str | None = None
) -> Trimmed:
    """For a model that never reads a masked token. The others are names of its blocks' arguments.

    A mask of booleans has the tokens last, and becomes None if nothing is left of it.
    """
    given = arguments.get(mask)
    if given is None or given.dtype != torch.bool:
        return Trimmed(arguments, {})
    by_sample = given.flatten(1).cpu()
    kept = by_sample.any(0).nonzero().flatten()
    kept = kept if len(kept) else kept.new_zeros(1)
    needs_mask, kept = not by_sample[:, kept].all(), kept.to(given.device)
    changes = {mask: given[..., kept] if needs_mask else None}
    changes[states] = arguments[states].index_select(1, kept)
    if rotary:
        changes[rotary] = tuple(each.index_select(0, kept) for each in arguments[rotary])
    return Trimmed(arguments | changes, {states: kept})


def to_whole_tiles(x: Tensor, dim: int) -> Tensor:
    """With zeros after its tokens, which cost no time up to the end of a matmul's tile."""
    return functional.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, -x.shape[dim] % _TILE_ROWS))
