"""GroupNorm and SiLU on channels-last images: one pass for the statistics, one to apply them."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from .launching import launch
from .tiles import IMAGE_TILE, Pointer, image_grid, load_float, own_pixels, require_shape

_TILES_A_SUM = 8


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
    affine = _affine(sums.sum(1, dtype=torch.float64) / pixels, norm, bias)
    out = torch.empty_like(x)
    launch(_scale_and_silu, (tiles, *others), x, affine, out, pixels, channels, **IMAGE_TILE)
    return out


def _affine(moments: Tensor, norm: nn.GroupNorm, bias: Tensor | None) -> Tensor:
    """Each sample's scale and shift for each channel. In float64, since the variance cancels."""
    groups = (norm.num_groups, -1)
    mean, mean_square = moments.unflatten(-1, groups).unbind(1)
    biased = mean if bias is None else mean + bias.view(groups)
    off_centre = biased - biased.mean(-1, keepdim=True)
    variance = (mean_square - mean.square() + off_centre.square()).mean(-1, keepdim=True)
    scale = (variance.clamp(min=0) + norm.eps).rsqrt() * norm.weight.view(groups)
    shift = norm.bias.view(groups) + (off_centre - mean) * scale
    return torch.stack([scale, shift], dim=1).float()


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
