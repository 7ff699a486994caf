"""The norm of queries or keys, and their rotary embedding, in place."""

import triton
import triton.language as tl
from torch import Tensor, nn

from .tiles import Pointer, load_float, own_rows, packed, require_shape, row_tiling, with_affine


def normalise_heads_(
    x: Tensor, norm: nn.LayerNorm | nn.RMSNorm, rotary: tuple[Tensor, Tensor] | None = None
) -> None:
    """`x` is `[tokens, batch, heads * head size]`, and may be some columns of a wider matrix.

    `rotary` holds cosines and sines, each `[tokens, head size]`, that turn neighbouring pairs.
    """
    tokens, batch, width = x.shape
    head_size = norm.normalized_shape[0]
    heads = width // head_size
    require_shape("x", x, tokens, batch, heads * head_size)
    cos, sin = rotary or (None, None)
    require_shape("the rotary embedding's cosines", cos, tokens, head_size)
    require_shape("the rotary embedding's sines", sin, tokens, head_size)

    matrix = x.view(tokens * batch, width)
    padded_heads, padded_size = triton.next_power_of_2(heads), triton.next_power_of_2(head_size)
    grid, tiling = row_tiling(len(matrix), padded_heads * padded_size)
    _normalise_heads[grid](
        matrix,
        *matrix.stride(),
        packed(norm.weight),
        packed(getattr(norm, "bias", None)),
        packed(cos),
        packed(sin),
        len(matrix),
        batch,
        norm.eps,
        CENTRED=isinstance(norm, nn.LayerNorm),
        HEADS=heads,
        PADDED_HEADS=padded_heads,
        SIZE=head_size,
        PADDED_SIZE=padded_size,
        **tiling,
    )


@triton.jit(do_not_specialize=["rows", "batch"])
def _normalise_heads(
    x: Pointer,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    weight: Pointer,
    bias: Pointer,
    cos: Pointer,
    sin: Pointer,
    rows: tl.tensor,
    batch: tl.tensor,
    eps: tl.tensor,
    CENTRED: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    row = own_rows(TILE_ROWS)[:, None, None]
    head = tl.arange(0, PADDED_HEADS)[None, :, None]
    feature = tl.arange(0, PADDED_SIZE)[None, None, :]
    in_head = (row < rows) & (feature < SIZE)
    inside = in_head & (head < HEADS)
    x += row * row_stride + (head * SIZE + feature) * column_stride

    tile = load_float(x, inside)
    if CENTRED:
        tile = tl.where(inside, tile - tl.sum(tile, axis=2, keep_dims=True) / SIZE, 0.0)
    tile *= tl.rsqrt(tl.sum(tile * tile, axis=2, keep_dims=True) / SIZE + eps)
    tile = with_affine(tile, weight, bias, feature, SIZE)

    if cos is not None:
        even, odd = tl.split(tl.reshape(tile, TILE_ROWS, PADDED_HEADS, PADDED_SIZE // 2, 2))
        turned = tl.reshape(tl.join(-odd, even), TILE_ROWS, PADDED_HEADS, PADDED_SIZE)
        angle = row.to(tl.int32) // batch * SIZE + feature
        tile = tile * load_float(cos + angle, in_head) + turned * load_float(sin + angle, in_head)
    tl.store(x, tile, inside)
