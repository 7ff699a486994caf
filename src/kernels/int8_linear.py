"""cuBLAS's int8 product, with its scales and bias applied in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from .launching import launch
from .linear_8bit import Quantised, int8_product
from .tiles import Pointer, load_float, own_rows, packed, require_shape

_ROWS, _COLUMNS = 16, 256


def scaled_int8_linear(x: Quantised, weight: Quantised, bias: Tensor | None, out: Tensor) -> Tensor:
    """`out` may be some columns of a wider matrix."""
    sums = int8_product(x.values, weight.values)
    rows, columns = sums.shape
    require_shape("the output", out, rows, columns)
    require_shape("the bias", bias, columns)
    launch(
        _scale_sums,
        (triton.cdiv(rows, _ROWS), triton.cdiv(columns, _COLUMNS)),
        *map(packed, (sums, x.scales, weight.scales, bias)),
        out,
        *out.stride(),
        rows,
        columns,
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _scale_sums(
    sums: Pointer,
    x_scales: Pointer,
    weight_scales: Pointer,
    bias: Pointer,
    out: Pointer,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = own_rows(ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < columns)
    tile = tl.load(sums + row * columns + column, inside).to(tl.float32)
    tile *= load_float(x_scales + row, row < rows)
    tile *= load_float(weight_scales + column, column < columns)
    if bias is not None:
        tile += load_float(bias + column, column < columns)
    tl.store(out + row * row_stride + column * column_stride, tile, inside)
