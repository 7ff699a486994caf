"""A bias, an RMSNorm over the channels of each pixel, and SiLU, for a channels-last video."""

import triton
import triton.language as tl
from torch import Tensor

from .launching import launch
from .tiles import Pointer, load_float, own_rows, packed, require_shape, row_tiling

SMALLEST_LENGTH = tl.constexpr(1e-12)  # as in `functional.normalize`


def channel_norm_silu(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """`silu(norm(x + bias))`. `out` may be some of the frames of a longer video."""
    batch, channels, *_ = x.shape
    require_shape("weight", weight, channels)
    require_shape("bias", bias, channels)
    require_shape("out", out, *x.shape)
    if not out[0].movedim(0, -1).is_contiguous():
        raise ValueError("the output must be channels-last")
    pixels = x[0, 0].numel()
    (tiles,), tiling = row_tiling(pixels, channels)
    launch(
        _channel_norm_silu,
        (tiles, batch),
        x.movedim(1, -1).contiguous(),
        packed(weight),
        packed(bias),
        out,
        out.stride(0) // channels,
        pixels,
        CHANNELS=channels,
        PADDED_CHANNELS=triton.next_power_of_2(channels),
        **tiling,
    )


@triton.jit(do_not_specialize=["out_pixels", "pixels"])
def _channel_norm_silu(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    out: Pointer,
    out_pixels: tl.tensor,
    pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    PADDED_CHANNELS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    pixel, channel = own_rows(TILE_ROWS)[:, None], tl.arange(0, PADDED_CHANNELS)[None, :]
    sample, inside = tl.program_id(1).to(tl.int64), (pixel < pixels) & (channel < CHANNELS)
    tile = load_float(x + (sample * pixels + pixel) * CHANNELS + channel, inside)
    if bias is not None:
        tile += load_float(bias + channel, channel < CHANNELS)
    length = tl.maximum(tl.sqrt(tl.sum(tile * tile, axis=1, keep_dims=True)), SMALLEST_LENGTH)
    tile *= CHANNELS**0.5 / length * load_float(weight + channel, channel < CHANNELS)
    tl.store(
        out + (sample * out_pixels + pixel) * CHANNELS + channel, tile * tl.sigmoid(tile), inside
    )
