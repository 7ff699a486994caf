"""A gated residual sum, a norm, modulation and the cast to fp8, in one pass over memory."""

from typing import Any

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
    parameters_of,
    require_shape,
    row_tiling,
    strided,
    with_affine,
)

_LARGEST_FLOAT16 = tl.constexpr(torch.finfo(torch.float16).max)


def residual_norm(
    x: Tensor,
    norm: Any,
    *,
    update: Tensor | None = None,
    second_update: Tensor | None = None,
    update_norm: Any = None,
    gate: Tensor | None = None,
    skip: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    indices: Tensor | None = None,
    total: Tensor | None = None,
    fp8: bool = False,
) -> tuple[Tensor, Tensor | Quantised]:
    """`total = x + gate * update_norm(update)`, and `norm(total) * (1 + scale) + shift`.

    `norm` is a LayerNorm or an RMSNorm, or None for the total alone. `update_norm` is an RMSNorm,
    and `second_update` is added to the update. The rows of `gate`, `scale` and `shift` repeat down
    `x`: there is one for each sample, or for each row. Or `indices` name one for each row of `x`.
    A float16 total stops at the largest finite value, which FLUX relies on. The columns
    of `skip` follow those of the total into the norm, and then `x` comes back for the total,
    unless a contiguous `total` is given to write it to. The norm then reads that as it was rounded,
    so that it makes no difference whether an earlier launch computed the sum.
    """
    rows, own_width = x.shape
    width = own_width + (0 if skip is None else skip.shape[1])
    per_sample = {"gate": gate, "scale": scale, "shift": shift}
    counts = {name: len(each) for name, each in per_sample.items() if each is not None}
    batch = counts.get("scale") or counts.get("shift") or counts.get("gate", 1)
    gates = counts.get("gate", 1) if indices is None else batch
    for name, tensor in per_sample.items():
        require_shape(name, tensor, gates if name == "gate" else batch, width)
    require_shape("update", update, rows, own_width)
    require_shape("second_update", second_update, rows, own_width)
    require_shape("indices", indices, rows)
    indices = indices if counts else None
    require_shape("skip", skip, rows, width - own_width)
    for each in (norm, update_norm):
        require_shape("a norm's weight", getattr(each, "weight", None), width)

    require_shape("total", total, rows, own_width)
    is_rounded = int(total is not None)
    if total is None and update is not None and skip is None:
        total = x.new_empty(rows, width)
    out: Any = (None, None)
    if norm is not None:
        out = Quantised.empty(rows, width, x.device) if fp8 else (x.new_empty(rows, width), None)
    grid, tiling = row_tiling(rows, width)
    launch(
        _residual_norm,
        grid,
        *strided(x),
        *strided(update),
        *strided(second_update),
        *strided(gate),
        *strided(skip),
        *strided(scale),
        *strided(shift),
        *parameters_of(update_norm),
        *parameters_of(norm),
        packed(indices),
        total,
        *out,
        rows,
        batch,
        gates,
        is_rounded,
        CENTRED=isinstance(norm, nn.LayerNorm),
        OWN_WIDTH=own_width,
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(width),
        **tiling,
    )
    total = x if total is None else total
    return total, total if norm is None else out if fp8 else out[0]


@triton.jit(do_not_specialize=["rows", "batch", "gates", "is_rounded"])
def _residual_norm(
    x: Pointer,
    x_stride: tl.tensor,
    update: Pointer,
    update_stride: tl.tensor,
    second_update: Pointer,
    second_stride: tl.tensor,
    gate: Pointer,
    gate_stride: tl.tensor,
    skip: Pointer,
    skip_stride: tl.tensor,
    scale: Pointer,
    scale_stride: tl.tensor,
    shift: Pointer,
    shift_stride: tl.tensor,
    update_weight: Pointer,
    update_bias: Pointer,
    update_eps: tl.tensor,
    weight: Pointer,
    bias: Pointer,
    eps: tl.tensor,
    indices: Pointer,
    total: Pointer,
    out: Pointer,
    out_scales: Pointer,
    rows: tl.tensor,
    batch: tl.tensor,
    gates: tl.tensor,
    is_rounded: tl.tensor,
    CENTRED: tl.constexpr,
    OWN_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    row = own_rows(TILE_ROWS)[:, None]
    sample = (row.to(tl.int32) % batch).to(tl.int64)
    gate_row = (row.to(tl.int32) % gates).to(tl.int64)
    column = tl.arange(0, PADDED_WIDTH)[None, :]
    inside = (row < rows) & (column < WIDTH)
    is_own = (row < rows) & (column < OWN_WIDTH)

    tile = load_float(x + row * x_stride + column, is_own)
    if indices is not None:
        index = tl.load(indices + row, row < rows, other=0).to(tl.int64)
        sample = tl.minimum(tl.maximum(index, 0), batch - 1)
        tile += tl.where(sample == index, 0.0, float("nan"))  # where torch would raise
        gate_row = sample
    if update is not None:
        change = load_float(update + row * update_stride + column, is_own)
        if second_update is not None:
            change += load_float(second_update + row * second_stride + column, is_own)
        if update_eps is not None:
            change = _normed(change, update_weight, update_bias, update_eps, column, WIDTH)
        if gate is not None:
            change *= load_float(gate + gate_row * gate_stride + column, is_own)
        tile += change
        if x.dtype.element_ty == tl.float16:
            tile = tl.clamp(tile, -_LARGEST_FLOAT16, _LARGEST_FLOAT16, tl.PropagateNan.ALL)
    if total is not None:
        tl.store(total + row * OWN_WIDTH + column, tile, is_own)
        tile = tl.where(is_rounded != 0, tile.to(total.dtype.element_ty).to(tl.float32), tile)
    if skip is not None:
        in_skip = inside & (column >= OWN_WIDTH)
        tile += load_float(skip + row * skip_stride + (column - OWN_WIDTH), in_skip)

    if out is not None:
        if CENTRED:  # the padding stays zero, so it cannot reach the variance or the fp8 scale
            tile = tl.where(inside, tile - tl.sum(tile, axis=1, keep_dims=True) / WIDTH, 0.0)
        tile = _normed(tile, weight, bias, eps, column, WIDTH)
        if scale is not None:
            tile *= 1 + load_float(scale + sample * scale_stride + column, inside)
        if shift is not None:
            tile += load_float(shift + sample * shift_stride + column, inside)
        if out_scales is not None:
            scales = scales_of(tile)
            tl.store(out_scales + row, scales, row < rows)
            tile *= 1 / scales
        tl.store(out + row * WIDTH + column, tile, inside)


@triton.jit
def _normed(
    tile: tl.tensor,
    weight: Pointer,
    bias: Pointer,
    eps: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    tile *= tl.rsqrt(tl.sum(tile * tile, axis=1, keep_dims=True) / WIDTH + eps)
    return with_affine(tile, weight, bias, column, WIDTH)
