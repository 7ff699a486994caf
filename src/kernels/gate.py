"""The gate on attention's output."""

import triton
import triton.language as tl
from torch import Tensor

from .launching import launch
from .tiles import Pointer, load_float, own_rows, require_shape, row_tiling, strided


def gated(x: Tensor, logits: Tensor, factor: float = 1.0) -> Tensor:
    """`x * sigmoid(logits) * factor`, with a logit for each column or for each head."""
    (rows, width), out = x.shape, x.new_empty(x.shape)
    head_dim = width // logits.shape[1]
    require_shape("x", x, len(logits), logits.shape[1] * head_dim)
    grid, tiling = row_tiling(rows, width)
    launch(
        _gated,
        grid,
        *strided(x),
        *strided(logits),
        out,
        factor,
        rows,
        HEAD_DIM=head_dim,
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(width),
        **tiling,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _gated(
    x: Pointer,
    x_stride: tl.tensor,
    logits: Pointer,
    logit_stride: tl.tensor,
    out: Pointer,
    factor: tl.tensor,
    rows: tl.tensor,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    row, column = own_rows(TILE_ROWS)[:, None], tl.arange(0, PADDED_WIDTH)[None, :]
    inside = (row < rows) & (column < WIDTH)
    gate = tl.sigmoid(load_float(logits + row * logit_stride + column // HEAD_DIM, inside))
    tile = load_float(x + row * x_stride + column, inside)
    tl.store(out + row * WIDTH + column, tile * gate * factor, inside)
