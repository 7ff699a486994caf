"""A persistent matmul with the step that follows it in its epilogue.

One warp loads ahead, also while the other eight work through an epilogue. They finish a tile in two
halves, each as wide as an attention head. A low-rank term is a few more steps through the same
buffers. They are in 16 bits, so an 8-bit product gets its scales before them.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..launching import launch
from ..low_rank import LowRank
from ..tiles import is_tma_aligned
from . import programs_on
from .epilogues import (
    HALF,
    ROWS,
    as_floats,
    by_column,
    load_halves,
    load_vector,
    normed_and_turned,
    scaled,
    silu,
    tanh_gelu,
)
from .pipeline import (
    Ring,
    as_block_of,
    async_load,
    async_store,
    make_tma_descriptor,
    mma_layout,
    release,
    ring_for,
    take,
)

_STEP_BYTES = 128
_STAGES = gl.constexpr(4)
_BAND = gl.constexpr(12)
"""Rows of tiles that are done together, so that their inputs stay in the L2 cache."""


class Epilogue(NamedTuple):
    """Contiguous vectors, of which any may be None. `out_scales` divide the output."""

    bias: gl.tensor = None
    x_scales: gl.tensor = None
    weight_scales: gl.tensor = None
    out_scales: gl.tensor = None


class HeadNorms(NamedTuple):
    """RMSNorm and the rotary embedding, for the queries and keys."""

    query_gains: gl.tensor
    key_gains: gl.tensor
    eps: gl.tensor
    query_factor: gl.tensor
    rotary: gl.tensor


class _Size(NamedTuple):
    rows: gl.tensor
    columns: gl.tensor
    depth: gl.tensor
    batch: gl.tensor
    first_key: gl.tensor
    first_value: gl.tensor


def matmul(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    epilogue: Epilogue,
    low_rank: LowRank | None,
    *,
    gelu: bool = False,
    gate_half: int | None = None,
    norms: HeadNorms | None = None,
    key_columns: tuple[int, int] = (0, 0),
) -> None:
    """With `norms`, the keys must start and end at multiples of 256 columns. For SwiGLU, which
    `gate_half` asks for, the weight must have a multiple of 256 rows, and a tile takes its halves
    from the weight's."""
    swiglu = gate_half is not None
    if not is_tma_aligned(out):
        raise ValueError("the output's rows must start at multiples of 16 bytes")
    rows, columns = len(x), len(weight)
    tiles = -(-rows // ROWS.value) * -(-columns // (2 * HALF.value))
    launch(
        _matmul,
        (min(programs_on(out.device), tiles),),
        *_descriptors(x, weight, swiglu),
        *(_descriptors(*low_rank, swiglu) if low_rank else (None, None)),
        make_tma_descriptor(out, ROWS.value, HALF.value),
        epilogue,
        norms,
        rows,
        columns,
        x.shape[1],
        1 if norms is None else rows // len(norms.rotary),
        *key_columns,
        GELU=gelu,
        GATE_HALF=gate_half,
        num_warps=8,
        maxnreg=168,
    )


def _descriptors(x: Tensor, weight: Tensor, is_paired: bool) -> tuple[Any, Any]:
    step = _STEP_BYTES // x.element_size()
    return (
        make_tma_descriptor(x, ROWS.value, step),
        make_tma_descriptor(weight.unflatten(0, (2, -1)), HALF.value, step, 2)
        if is_paired
        else make_tma_descriptor(weight, 2 * HALF.value, step),
    )


@gluon.jit(do_not_specialize=["rows", "columns", "depth", "batch", "first_key", "first_value"])
def _matmul(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    left: tma.tensor_descriptor,
    right: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    epilogue: Epilogue,
    norms: HeadNorms,
    rows: gl.tensor,
    columns: gl.tensor,
    depth: gl.tensor,
    batch: gl.tensor,
    first_key: gl.tensor,
    first_value: gl.tensor,
    GELU: gl.constexpr,
    GATE_HALF: gl.constexpr,
) -> None:
    ring, size = ring_for(x, _STAGES, 1), _Size(rows, columns, depth, batch, first_key, first_value)
    shape: gl.constexpr = [_STAGES] + weight.block_type.shape
    weights = gl.allocate_shared_memory(
        weight.dtype, shape, weight.layout
    )  # on the ring's barriers
    gl.warp_specialize(
        [
            (_consume, (ring, weights, size, left, right, out, epilogue, norms, GELU, GATE_HALF)),
            (_produce, (ring, weights, size, x, weight, left, right)),
        ],
        [1],
        [24],
    )


@gluon.jit
def _count_tiles(size: _Size) -> gl.tensor:
    return gl.cdiv(size.rows, ROWS) * gl.cdiv(size.columns, 2 * HALF)


@gluon.jit
def _corner(tile: gl.tensor, size: _Size) -> tuple[gl.tensor, gl.tensor]:
    in_band = _BAND * gl.cdiv(size.columns, 2 * HALF)
    first, tile = tile // in_band * _BAND, tile % in_band
    height = gl.minimum(gl.cdiv(size.rows, ROWS) - first, _BAND)
    return (first + tile % height) * ROWS, tile // height * 2 * HALF


@gluon.jit
def _produce(
    ring: Ring,
    weights: gl.shared_memory_descriptor,
    size: _Size,
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    left: tma.tensor_descriptor,
    right: tma.tensor_descriptor,
) -> None:
    iteration = 0
    for tile in range(gl.program_id(0), _count_tiles(size), gl.num_programs(0)):
        corner = _corner(tile, size)
        iteration = _load_steps(ring, weights, iteration, x, weight, corner, size.depth)
        if left is not None:
            iteration = _load_steps(ring, weights, iteration, left, right, corner, left.shape[1])


@gluon.jit
def _load_steps(
    ring: Ring,
    weights: gl.shared_memory_descriptor,
    iteration: gl.tensor,
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    corner: gl.tuple,
    depth: gl.tensor,
) -> gl.tensor:
    is_paired: gl.constexpr = len(weight.block_type.shape) == 3
    row, column = corner
    for start in range(0, depth, x.block_type.shape[1]):
        slot, phase = iteration % _STAGES, iteration // _STAGES
        full = ring.full.index(slot)
        mbarrier.wait(ring.free.index(slot), (phase & 1) ^ 1)
        mbarrier.expect(full, x.block_type.nbytes + weight.block_type.nbytes)
        async_load(x, (row, start), full, as_block_of(x, ring.buffers.index(slot)))
        place = (0, column // 2, start) if is_paired else (column, start)
        async_load(weight, place, full, as_block_of(weight, weights.index(slot)))
        iteration += 1
    return iteration


@gluon.jit
def _consume(
    ring: Ring,
    weights: gl.shared_memory_descriptor,
    size: _Size,
    left: tma.tensor_descriptor,
    right: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    epilogue: Epilogue,
    norms: HeadNorms,
    GELU: gl.constexpr,
    GATE_HALF: gl.constexpr,
) -> None:
    layout: gl.constexpr = mma_layout(8, HALF, weights.dtype)
    SWIGLU: gl.constexpr = len(weights.shape) == 4
    staging = gl.allocate_shared_memory(out.dtype, out.block_type.shape, out.layout)
    steps, iteration = gl.cdiv(size.depth, weights.shape[-1]), 0
    if left is not None and epilogue.x_scales is None:
        steps += gl.cdiv(left.shape[1], weights.shape[-1])
    for tile in range(gl.program_id(0), _count_tiles(size), gl.num_programs(0)):
        # The epilogue's inputs are asked for first, and arrive during the products.
        first_row, column = _corner(tile, size)
        row = gl.minimum(first_row + gl.arange(0, ROWS, gl.SliceLayout(1, layout)), size.rows - 1)
        starts = (column // 2, (column + size.columns) // 2) if SWIGLU else (column, column + HALF)
        if epilogue.bias is not None:
            biases = load_halves(epilogue.bias, starts, size.columns)
        if epilogue.x_scales is not None:
            x_scales = gl.load(epilogue.x_scales + row)
            weight_scales = load_halves(epilogue.weight_scales, starts, size.columns)
        if epilogue.out_scales is not None:
            out_scales = gl.load(epilogue.out_scales + row)
        if norms is not None:
            is_query, is_value = column < size.first_key, column >= size.first_value
            gains = load_vector(norms.query_gains if is_query else norms.key_gains, 0, HALF)
            gains *= gl.where(is_query, norms.query_factor, 1.0)
            feature = gl.arange(0, HALF, gl.SliceLayout(0, layout))[None, :]
            angles = gl.load(
                norms.rotary + (row // size.batch)[:, None] * HALF + feature, ~is_value
            )

        halves = _products(ring, weights, iteration, steps)
        iteration += steps
        if left is not None and epilogue.x_scales is not None:
            first = scaled(as_floats(halves[0], layout), x_scales, weight_scales[0])
            halves = first, scaled(as_floats(halves[1], layout), x_scales, weight_scales[1])
            halves, iteration = _plus_low_rank(halves, ring, weights, iteration, left, right)

        for half in gl.static_range(2):
            y = as_floats(halves[half], layout)
            if epilogue.x_scales is not None and left is None:
                y = scaled(y, x_scales, weight_scales[half])
            if epilogue.bias is not None:
                y += by_column(biases[half], y)
            if GELU:
                y = tanh_gelu(y, 1.0 if epilogue.out_scales is None else (1 / out_scales)[:, None])
            if norms is not None:
                if ~is_value:
                    y = normed_and_turned(y, gains, norms.eps, angles)
            if half == GATE_HALF:
                y = silu(y)
            if not SWIGLU:
                _store(y, staging, out, first_row, starts[half])
            elif half == 0:
                factor = y
            else:
                _store(factor * y, staging, out, first_row, starts[0])
    tma.store_wait(0)


@gluon.jit
def _store(
    y: gl.tensor,
    staging: gl.shared_memory_descriptor,
    out: tma.tensor_descriptor,
    row: gl.tensor,
    column: gl.tensor,
) -> None:
    y = y.to(out.dtype)
    tma.store_wait(0)
    staging.store(y)
    fence_async_shared()
    async_store(out, (row, column), staging)


@gluon.jit
def _products(
    ring: Ring, weights: gl.shared_memory_descriptor, first_iteration: gl.tensor, steps: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    IS_INT8: gl.constexpr = weights.dtype == gl.int8  # Triton has no wider instruction for it
    layout: gl.constexpr = mma_layout(8, HALF if IS_INT8 else 2 * HALF, weights.dtype)
    total = gl.zeros([ROWS, 2 * HALF], gl.int32 if IS_INT8 else gl.float32, layout)
    for iteration in range(first_iteration, first_iteration + steps):
        x, weight = take(ring, iteration), weights.index(iteration % _STAGES)
        weight = weight.reshape([2 * HALF, weights.shape[-1]]).permute((1, 0))
        total = warpgroup_mma_wait(1, [warpgroup_mma(x, weight, total, is_async=True)])
        mbarrier.arrive(
            ring.free.index((iteration + _STAGES - 1) % _STAGES), pred=iteration > first_iteration
        )
    total = warpgroup_mma_wait(0, [total])
    release(ring, first_iteration + steps - 1)
    left, right = gl.split(total.reshape([ROWS, 2, HALF]).permute([0, 2, 1]))
    return left, right


@gluon.jit
def _plus_low_rank(
    halves: gl.tuple,
    ring: Ring,
    weights: gl.shared_memory_descriptor,
    iteration: gl.tensor,
    left: tma.tensor_descriptor,
    right: tma.tensor_descriptor,
) -> tuple[gl.tuple, gl.tensor]:
    layout: gl.constexpr = mma_layout(8, HALF, left.dtype)
    STEP: gl.constexpr = left.block_type.shape[1]
    first, second = as_floats(halves[0], layout), as_floats(halves[1], layout)
    for _ in range(0, left.shape[1], STEP):
        x = as_block_of(left, take(ring, iteration))
        weight = as_block_of(right, weights.index(iteration % _STAGES)).reshape([2 * HALF, STEP])
        first = warpgroup_mma(x, weight.slice(0, HALF).permute((1, 0)), first, is_async=True)
        second = warpgroup_mma(x, weight.slice(HALF, HALF).permute((1, 0)), second, is_async=True)
        first, second = warpgroup_mma_wait(0, [first, second])
        release(ring, iteration)
        iteration += 1
    return (first, second), iteration
