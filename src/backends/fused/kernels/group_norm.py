"""GroupNorm and SiLU on channels-last images: one pass for the statistics, one to apply them."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from .tiles import Pointer, load_float, own_rows, require_shape

# One tile shape for every width, so that a decoder's layers share their compiled kernels.
_TILE = {"TILE_PIXELS": 32, "TILE_CHANNELS": 128}
_TILES_A_SUM = 8


def group_norm_silu(x: Tensor, norm: nn.GroupNorm) -> Tensor:
    """Returns a channels-last image, which convolutions then take without transposing it."""
    batch, channels, height, width = x.shape
    require_shape("x", x, batch, norm.num_channels, height, width)
    x = x.contiguous(memory_format=torch.channels_last)
    pixels = height * width
    tiles = triton.cdiv(pixels, _TILE["TILE_PIXELS"])
    others = (triton.cdiv(channels, _TILE["TILE_CHANNELS"]), batch)

    parts = triton.cdiv(tiles, _TILES_A_SUM)
    sums = x.new_empty(batch, parts, 2, channels, dtype=torch.float32)
    _sum_pixels[parts, *others](x, sums, pixels, channels, TILES=_TILES_A_SUM, **_TILE)
    out = torch.empty_like(x)
    _scale_and_silu[tiles, *others](x, _affine(sums, pixels, norm), out, pixels, channels, **_TILE)
    return out


def _affine(sums: Tensor, pixels: int, norm: nn.GroupNorm) -> Tensor:
    """Each sample's scale and shift for each channel. In float64, since the variance cancels."""
    by_group = sums.sum(1, dtype=torch.float64).unflatten(-1, (norm.num_groups, -1))
    mean, mean_square = (by_group.mean(-1, keepdim=True) / pixels).unbind(1)
    variance = (mean_square - mean.square()).clamp(min=0)
    scale = (variance + norm.eps).rsqrt() * norm.weight.view(norm.num_groups, -1)
    shift = norm.bias.view(norm.num_groups, -1) - mean * scale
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
    part, sample = tl.program_id(0).to(tl.int64), tl.program_id(2).to(tl.int64)
    channel = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    values = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    squares = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    for index in tl.static_range(TILES):
        pixel = (part * TILES + index) * TILE_PIXELS + tl.arange(0, TILE_PIXELS)[:, None]
        inside = (pixel < pixels) & (channel < channels)
        tile = load_float(x + (sample * pixels + pixel) * channels + channel, inside)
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
    pixel, sample = own_rows(TILE_PIXELS)[:, None], tl.program_id(2).to(tl.int64)
    channel = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    inside = (pixel < pixels) & (channel < channels)
    offset = (sample * pixels + pixel) * channels + channel
    affine += sample * 2 * channels + channel
    tile = load_float(x + offset, inside) * load_float(affine, channel < channels)
    tile += load_float(affine + channels, channel < channels)
    tl.store(out + offset, tile * tl.sigmoid(tile), inside)
