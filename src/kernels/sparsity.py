"""The blocks in which the attention kernels work, and the table that lets them leave some out."""

from typing import NamedTuple

import torch
import triton.language as tl

from .key_mask import ListedKeys
from .linear_8bit import FP8
from .tiles import Pointer

ROWS = tl.constexpr(64)
"""The queries of one warpgroup."""
KEY_BLOCK = {torch.bfloat16: 128, torch.int8: 128, FP8: 256}
"""By the dtype of the keys. In 8 bits those of a block share a scale, and so do their values."""


def tile_rows(operands: torch.dtype, head_dim: int) -> int:
    """The queries that take the same blocks. Small heads leave registers for a third warpgroup."""
    return int(ROWS.value * (2 if head_dim == 128 or operands == FP8 else 3))


class Sparsity(NamedTuple):
    chosen: ListedKeys
    """For each tile of each head, the numbers of its blocks in rising order: at least one."""
    log_sums: Pointer
    """Room for the binary logarithm of the sum of each query's exponentials."""
