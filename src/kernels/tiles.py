"""How kernels divide a matrix among programs, and read and write their share."""

from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

Pointer: TypeAlias = tl.tensor
"""In a kernel's signature. None, for an input that is left out, removes its code."""

TMA_ALIGNMENT = 16
"""In bytes, of the address and the strides of what Hopper's copy engine reads or writes."""

_TILE_ELEMENTS = 4096
_ELEMENTS_A_WARP = 1024
_MOST_WARPS = 8
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

IMAGE_TILE = {"TILE_PIXELS": 32, "TILE_CHANNELS": 128}
"""One shape for every width, so that a decoder's layers share their compiled kernels."""


class Heads(NamedTuple):
    """A `[batch, heads, tokens, head_dim]` tensor whose last stride is 1."""

    pointer: Pointer
    batch_stride: tl.tensor
    head_stride: tl.tensor
    token_stride: tl.tensor


def heads_of(x: Tensor) -> Heads:
    """It is copied only if a head has gaps.

    A stride that is never used is zero, so that its value causes no second compile.
    """
    x = x if x.stride(3) == 1 else x.contiguous()
    steps = zip(x.shape[:3], x.stride(), strict=False)
    return Heads(x, *(step * (size > 1) for size, step in steps))


def row_tiling(rows: int, row_elements: int) -> tuple[tuple[int], dict[str, Any]]:
    """A grid and launch arguments that give each program whole rows, several if they are short."""
    padded = triton.next_power_of_2(row_elements)
    tile_rows = max(1, _TILE_ELEMENTS // padded)
    warps = min(_MOST_WARPS, tile_rows * padded // _ELEMENTS_A_WARP)
    return (triton.cdiv(rows, tile_rows),), {"TILE_ROWS": tile_rows, "num_warps": warps}


def image_grid(batch: int, pixels: int, channels: int) -> tuple[int, int, int]:
    across = triton.cdiv(channels, IMAGE_TILE["TILE_CHANNELS"])
    return triton.cdiv(pixels, IMAGE_TILE["TILE_PIXELS"]), across, batch


def strided(matrix: Tensor | None) -> tuple[Tensor | None, int]:
    """A matrix as a kernel's pointer and row stride. It is copied only if its columns have gaps."""
    if matrix is None:
        return None, 0
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    return matrix, matrix.stride(0)


def packed(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def parameters_of(norm: Any) -> tuple[Tensor | None, Tensor | None, float | None]:
    """The weight, bias and epsilon of one of torch's or diffusers' norms, or of None."""
    weight, bias, eps = (getattr(norm, name, None) for name in ("weight", "bias", "eps"))
    if norm is not None and eps is None:
        raise ValueError("a norm needs its eps to be set")
    return packed(weight), packed(bias), eps


def is_tma_aligned(x: Tensor) -> bool:
    steps = [step for size, step in zip(x.shape[:-1], x.stride(), strict=False) if size > 1]
    is_regular = all(step and step * x.element_size() % TMA_ALIGNMENT == 0 for step in steps)
    return is_regular and x.stride(-1) == 1 and x.data_ptr() % TMA_ALIGNMENT == 0


def require_shape(name: str, tensor: Tensor | None, *shape: int) -> None:
    """A kernel would read past the end of a smaller tensor, and say nothing."""
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {list(shape)}")


@triton.jit
def own_rows(TILE_ROWS: tl.constexpr) -> tl.tensor:
    """In 64 bits, since a large batch has more than 2**31 elements."""
    return tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)


@triton.jit
def own_pixels(
    tile: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's offsets in a channels-last image, which of them lie inside, and their channels."""
    pixel = tile * TILE_PIXELS + tl.arange(0, TILE_PIXELS)[:, None]
    channel = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    offset = (tl.program_id(2).to(tl.int64) * pixels + pixel) * channels + channel
    return offset, (pixel < pixels) & (channel < channels), channel


@triton.jit
def load_float(pointers: Pointer, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def times(tile: tl.tensor, matrix: tl.tensor, plus: tl.tensor = None) -> tl.tensor:
    if _IS_INTERPRETED:  # it would multiply the bits of a bfloat16
        tile, matrix = tile.to(tl.float32), matrix.to(tl.float32)
    return tl.dot(tile, matrix, plus, input_precision="ieee")


@triton.jit
def with_affine(
    tile: tl.tensor, weight: Pointer, bias: Pointer, feature: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """A norm's own weight and bias, where it has them."""
    if weight is not None:
        tile *= load_float(weight + feature, feature < SIZE)
    if bias is not None:
        tile += load_float(bias + feature, feature < SIZE)
    return tile
