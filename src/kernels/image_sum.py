"""A convolution's bias and a residual, added to a channels-last image in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import launch
from .tiles import IMAGE_TILE, Pointer, image_grid, load_float, own_pixels, require_shape


def with_bias(x: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
    """Overwrites `x` if that is channels-last."""
    batch, channels, height, width = x.shape
    require_shape("bias", bias, channels)
    require_shape("residual", residual, *x.shape)
    x = x.contiguous(memory_format=torch.channels_last)
    if residual is not None:
        residual = residual.contiguous(memory_format=torch.channels_last)
    pixels = height * width
    grid = image_grid(batch, pixels, channels)
    launch(_add, grid, x, bias.contiguous(), residual, pixels, channels, **IMAGE_TILE)
    return x


@triton.jit(do_not_specialize=["pixels"])
def _add(
    x: Pointer,
    bias: Pointer,
    residual: Pointer,
    pixels: tl.tensor,
    channels: tl.tensor,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    offset, inside, channel = own_pixels(
        tl.program_id(0), pixels, channels, TILE_PIXELS, TILE_CHANNELS
    )
    tile = load_float(x + offset, inside) + load_float(bias + channel, channel < channels)
    if residual is not None:
        tile += load_float(residual + offset, inside)
    tl.store(x + offset, tile, inside)
