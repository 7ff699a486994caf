"""GroupNorm and SiLU on channels-last images: one pass for the statistics, one to apply them."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from .launching import launch
from .tiles import (
    IMAGE_TILE,
    Pointer,
    image_grid,
    load_float,
    own_pixels,
    packed,
    parameters_of,
    require_shape,
)

_TILES_A_SUM = 8
_USUAL_GROUP = 32
"""Channels. All narrower groups share one compiled kernel."""


def group_norm_silu(x: Tensor, norm: nn.GroupNorm, bias: Tensor | None = None) -> Tensor:
    """Of `x` plus a bias for each channel, which costs no pass of its own.

    Returns a channels-last image, which convolutions then take without transposing it.
    """
    batch, channels, height, width = x.shape
    require_shape("x", x, batch, norm.num_channels, height, width)
    require_shape("bias", bias, channels)
    x = x.contiguous(memory_format=torch.channels_last)
    pixels = height * width
    tiles, *others = image_grid(batch, pixels, channels)

    parts = triton.cdiv(tiles, _TILES_A_SUM)
    sums = x.new_empty(batch, parts, 2, channels, dtype=torch.float32)
    launch(_sum_pixels, (parts, *others), x, sums, pixels, channels, _TILES_A_SUM, **IMAGE_TILE)
    affine = _affine(sums.sum(1, dtype=torch.float64), pixels, norm, bias)
    out = torch.empty_like(x)
    launch(_scale_and_silu, (tiles, *others), x, affine, out, pixels, channels, **IMAGE_TILE)
    return out


def _affine(sums: Tensor, pixels: int, norm: nn.GroupNorm, bias: Tensor | None) -> Tensor:
    """Each sample's scale and shift for each channel."""
    affine, size = sums.new_empty(sums.shape, dtype=torch.float32), sums.shape[2] // norm.num_groups
    arguments = (sums, packed(bias), *parameters_of(norm), affine, pixels, size)
    padded = max(triton.next_power_of_2(size), _USUAL_GROUP)
    launch(_group_affine, (norm.num_groups, len(sums)), *arguments, PADDED=padded, num_warps=1)
    return affine


@triton.jit(do_not_specialize=["pixels", "size"])
def _group_affine(
    sums: Pointer,
    bias: Pointer,
    gains: Pointer,
    shifts: Pointer,
    eps: tl.tensor,
    affine: Pointer,
    pixels: tl.tensor,
    size: tl.tensor,
    PADDED: tl.constexpr,
) -> None:
    """In float64, since the variance cancels."""
    channels, inside = tl.num_programs(0) * size, tl.arange(0, PADDED) < size
    channel = tl.program_id(0) * size + tl.arange(0, PADDED)
    place = tl.program_id(1) * 2 * channels + channel
    mean = tl.load(sums + place, inside, other=0.0) / pixels
    mean_square, biased = tl.load(sums + place + channels, inside, other=0.0) / pixels, mean
    if bias is not None:
        biased += load_float(bias + channel, inside)
    off_centre = tl.where(inside, biased - tl.sum(biased, 0) / size, 0.0)
    variance = tl.sum(mean_square - mean * mean + off_centre * off_centre, 0) / size
    variance = tl.where(variance < 0, 0.0, variance)
    scale = load_float(gains + channel, inside) / tl.sqrt(variance + eps)
    tl.store(affine + place, scale, inside)
    shift = load_float(shifts + channel, inside) + (off_centre - mean) * scale
    tl.store(affine + place + channels, shift, inside)


@triton.jit(do_not_specialize=["pixels"])
def _sum_pixels(
    x: Pointer,
    sums: Pointer,
    pixels: tl.tensor,
    channels: tl.tensor,
    TILES: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    part, sample = tl.program_id(0), tl.program_id(2).to(tl.int64)
    values = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    squares = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    for index in tl.static_range(TILES):
        offset, inside, channel = own_pixels(
            part * TILES + index, pixels, channels, TILE_PIXELS, TILE_CHANNELS
        )
        tile = load_float(x + offset, inside)
        values += tile
        squares += tile * tile
    sums += (sample * tl.num_programs(0) + part) * 2 * channels + channel
    tl.store(sums, tl.sum(values, axis=0, keep_dims=True), channel < channels)
    tl.store(sums + channels, tl.sum(squares, axis=0, keep_dims=True), channel < channels)


@triton.jit(do_not_specialize=["pixels"])
def _scale_and_silu(
    x: Pointer,
    affine: Pointer,
    out: Pointer,
    pixels: tl.tensor,
    channels: tl.tensor,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    offset, inside, channel = own_pixels(
        tl.program_id(0), pixels, channels, TILE_PIXELS, TILE_CHANNELS
    )
    affine += tl.program_id(2) * 2 * channels + channel
    tile = load_float(x + offset, inside) * load_float(affine, channel < channels)
    tile += load_float(affine + channels, channel < channels)
    tl.store(out + offset, tile * tl.sigmoid(tile), inside)
