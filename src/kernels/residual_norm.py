"""A gated residual sum, LayerNorm, modulation and the cast to fp8, in one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from .launching import launch
from .linear_8bit import Quantised
from .quantise import scales_of
from .tiles import (
    Pointer,
    load_float,
    own_rows,
    packed,
    require_shape,
    row_tiling,
    strided,
    with_affine,
)

_LARGEST_FLOAT16 = tl.constexpr(torch.finfo(torch.float16).max)


def residual_norm(
    x: Tensor,
    norm: nn.LayerNorm,
    *,
    update: Tensor | None = None,
    gate: Tensor | None = None,
    skip: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    fp8: bool = False,
) -> tuple[Tensor, Tensor | Quantised]:
    """`total = x + gate * update`, and `norm(total) * (1 + scale) + shift`.

    `gate`, `scale` and `shift` have a row for each sample. A float16 total stops at the largest
    finite value, which FLUX relies on. The columns of `skip` follow those of the total into the
    norm, and then no total is written: `x` comes back in its place.
    """
    rows, width = len(x), norm.normalized_shape[0]
    per_sample = {"gate": gate, "scale": scale, "shift": shift}
    batch = max((len(each) for each in per_sample.values() if each is not None), default=1)
    for name, tensor in per_sample.items():
        require_shape(name, tensor, batch, width)
    own_width = width if skip is None else width - skip.shape[1]
    require_shape("x", x, rows, own_width)
    require_shape("update", update, rows, own_width)
    require_shape("skip", skip, rows, width - own_width)

    total = x.new_empty(rows, width) if update is not None and skip is None else None
    out = Quantised.empty(rows, width, x.device) if fp8 else x.new_empty(rows, width)
    grid, tiling = row_tiling(rows, width)
    launch(
        _residual_norm,
        grid,
        *strided(x),
        *strided(update),
        *_per_sample(gate),
        *strided(skip),
        *_per_sample(scale),
        *_per_sample(shift),
        packed(norm.weight),
        packed(norm.bias),
        total,
        *(out if isinstance(out, Quantised) else (out, None)),
        rows,
        batch,
        norm.eps,
        OWN_WIDTH=own_width,
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(width),
        **tiling,
    )
    return x if total is None else total, out


def _per_sample(rows: Tensor | None) -> tuple[Tensor | None, int]:
    """The kernel finds a sample's row with 32 bits, so rows that lie further apart are packed."""
    is_too_far = rows is not None and (len(rows) - 1) * rows.stride(0) >= 2**31
    return strided(packed(rows) if is_too_far else rows)


@triton.jit(do_not_specialize=["rows", "batch"])
def _residual_norm(
    x: Pointer,
    x_stride: tl.tensor,
    update: Pointer,
    update_stride: tl.tensor,
    gate: Pointer,
    gate_stride: tl.tensor,
    skip: Pointer,
    skip_stride: tl.tensor,
    scale: Pointer,
    scale_stride: tl.tensor,
    shift: Pointer,
    shift_stride: tl.tensor,
    weight: Pointer,
    bias: Pointer,
    total: Pointer,
    out: Pointer,
    out_scales: Pointer,
    rows: tl.tensor,
    batch: tl.tensor,
    eps: tl.tensor,
    OWN_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    row = own_rows(TILE_ROWS)[:, None]
    sample = row.to(tl.int32) % batch
    column = tl.arange(0, PADDED_WIDTH)[None, :]
    inside = (row < rows) & (column < WIDTH)
    is_own = (row < rows) & (column < OWN_WIDTH)

    tile = load_float(x + row * x_stride + column, is_own)
    if update is not None:
        change = load_float(update + row * update_stride + column, is_own)
        if gate is not None:
            change *= load_float(gate + sample * gate_stride + column, is_own)
        tile += change
        if x.dtype.element_ty == tl.float16:
            tile = tl.clamp(tile, -_LARGEST_FLOAT16, _LARGEST_FLOAT16, tl.PropagateNan.ALL)
    if total is not None:
        tl.store(total + row * WIDTH + column, tile, inside)
    if skip is not None:
        in_skip = inside & (column >= OWN_WIDTH)
        tile += load_float(skip + row * skip_stride + (column - OWN_WIDTH), in_skip)

    # The padding stays zero from here on, so it cannot reach the variance or the fp8 scale.
    tile = tl.where(inside, tile - tl.sum(tile, axis=1, keep_dims=True) / WIDTH, 0.0)
    tile *= tl.rsqrt(tl.sum(tile * tile, axis=1, keep_dims=True) / WIDTH + eps)
    tile = with_affine(tile, weight, bias, column, WIDTH)
    if scale is not None:
        tile *= 1 + load_float(scale + sample * scale_stride + column, inside)
    if shift is not None:
        tile += load_float(shift + sample * shift_stride + column, inside)

    if out_scales is not None:
        scales = scales_of(tile)
        tl.store(out_scales + row, scales, row < rows)
        tile *= 1 / scales
    tl.store(out + row * WIDTH + column, tile, inside)
