"""Attention in fp8 throughout. Its softmax computes no exponential for a weight.

Read as an integer, an e4m3 number is close to eight times its binary logarithm, plus a constant.
One multiply-add and a rounding therefore turn a logit into the bits of its weight, two at a time in
float16. That is off by 3.1 %, where a true exponential rounded to fp8 is off by 2.6 %. The tensor
cores add up the weights as they are, so what these errors have in common cancels.

The tensor cores add fp8 products with about 14 bits, and would lose the small ones among thousands
of keys. Each block's share is therefore added to the output outside them, in float32.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..launching import launch
from ..linear_8bit import FP8, Quantised
from ..sparsity import KEY_BLOCK, ROWS, Sparsity, tile_rows
from ..tiles import Heads, heads_of
from . import programs_on
from .attention_tiles import (
    LARGEST_FLOAT,
    UNSPECIALISED,
    Place,
    Progress,
    Rings,
    Sources,
    Work,
    block_at,
    block_scales,
    load_query_scales,
    load_tile,
    masked,
    past_tile,
    place_of,
    rings_for,
    rounded_product,
    store_rows,
    work_for,
)
from .epilogues import by_row
from .pipeline import make_tma_descriptor, mma_layout, release, take

_GROUPS = gl.constexpr(tile_rows(FP8, 128) // ROWS.value)
_KEYS = gl.constexpr(KEY_BLOCK[FP8])
_SUM_COLUMNS = gl.constexpr(8)
_CODE_OF_PEAK = gl.constexpr(1024 + 122)
"""From 1024 on, float16 counts in ones, and its low byte is the count. 127 would be NaN."""
_OCTAVES_OF_PEAK = gl.constexpr((122 - 56) / 8 + 0.057)
"""Of its weight. 56 is the code of 1, and codes between two powers are 0.057 high on average."""
_LARGEST_OFFSET = gl.constexpr(4096)
"""Rounding it moves a code by 2 at most. It binds at logits whose fp8 error is above 1 anyway."""
_OCTAVES_OF_UNIT = gl.constexpr(32)
_OCTAVES_OF_FP8 = gl.constexpr(16)


class _Scales(NamedTuple):
    query: gl.tensor
    key: gl.tensor
    value: gl.tensor


def attend(
    query: Quantised,
    key: Quantised,
    value: Quantised,
    out: Tensor,
    key_counts: Tensor | None,
    sparsity: Sparsity | None,
) -> None:
    """They are as `quantise_heads.py` makes them."""
    head_dim = out.shape[3]
    work = work_for(query.values, key.values, key_counts, sparsity)
    launch(
        _fp8_attention,
        (min(programs_on(out.device), work.tiles),),
        make_tma_descriptor(query.values, ROWS.value, head_dim),
        make_tma_descriptor(key.values, _KEYS.value, head_dim),
        make_tma_descriptor(value.values, head_dim, _KEYS.value),
        heads_of(out),
        _Scales(query.scales, key.scales, value.scales),
        *work,
        num_warps=4,
        maxnreg=168,
    )


@gluon.jit(do_not_specialize=UNSPECIALISED)
def _fp8_attention(
    query: tma.tensor_descriptor,
    key: tma.tensor_descriptor,
    value: tma.tensor_descriptor,
    output: Heads,
    scales: _Scales,
    heads: gl.tensor,
    group: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    tiles: gl.tensor,
    key_counts: gl.tensor,
    is_masked: gl.tensor,
    sparsity: Sparsity,
) -> None:
    sources = Sources(query, key, value)
    work = Work(heads, group, queries, keys, tiles, key_counts, is_masked, sparsity)
    rings, ones = rings_for(sources, _GROUPS, 3), _ones()
    gl.warp_specialize(
        [
            (_consume, (rings, work, output, scales, ones, gl.constexpr(0))),
            (_consume, (rings, work, output, scales, ones, gl.constexpr(1))),
            (_produce, (rings, work, sources)),
        ],
        [4, 1],
        [240, 24],
    )


@gluon.jit
def _ones() -> gl.shared_memory_descriptor:
    """From their bits, since ptxas 12.8 fills only half of a register with a converted constant."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    ones = gl.full([_SUM_COLUMNS, _KEYS], 0x38, gl.uint8, layout).to(gl.float8e4nv, bitcast=True)
    shared = gl.allocate_shared_memory(ones.dtype, ones.shape, gl.NVMMASharedLayout(128, 8), ones)
    fence_async_shared()
    return shared


@gluon.jit
def _produce(rings: Rings, work: Work, sources: Sources) -> None:
    done = Progress(gl.to_tensor(0), gl.to_tensor(0))
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        done = load_tile(rings, work, sources, tile, done)


@gluon.jit
def _consume(
    rings: Rings,
    work: Work,
    output: Heads,
    scales: _Scales,
    ones: gl.shared_memory_descriptor,
    GROUP: gl.constexpr,
) -> None:
    done = Progress(gl.to_tensor(0), gl.to_tensor(0))
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        place = place_of(tile, rings, work, GROUP)
        out, log_sums = _attend_rows(rings, work, scales, ones.permute((1, 0)), place, done, GROUP)
        store_rows(out, log_sums, output, place, work)
        done = past_tile(done, place)


@gluon.jit
def _attend_rows(
    rings: Rings,
    work: Work,
    scales: _Scales,
    ones: gl.shared_memory_descriptor,
    place: Place,
    done: Progress,
    GROUP: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """`sums` is in units of `2**unit`, and `out` in those times the latest values' scale."""
    queries, keys, values = rings
    HEAD_DIM: gl.constexpr = queries.buffers.shape[4]
    logit_layout: gl.constexpr = mma_layout(4, _KEYS, gl.float8e4nv)
    out_layout: gl.constexpr = mma_layout(4, HEAD_DIM, gl.float8e4nv)
    sum_layout: gl.constexpr = mma_layout(4, _SUM_COLUMNS, gl.float8e4nv)
    zeros = gl.zeros([ROWS, _KEYS], gl.float16, logit_layout)
    out = gl.zeros([ROWS, HEAD_DIM], gl.float32, out_layout)
    sums = gl.zeros([ROWS, _SUM_COLUMNS], gl.float32, sum_layout)
    row_max = gl.full([ROWS], -LARGEST_FLOAT, gl.float32, gl.SliceLayout(1, logit_layout))
    unit, value_scale = row_max, 1.0
    query_scales = load_query_scales(scales.query, place, work, logit_layout)
    key_scales = block_scales(scales.key, place, work, _KEYS)
    value_scales = block_scales(scales.value, place, work, _KEYS)

    query = take(queries, _GROUPS * done.tiles + GROUP)
    for IS_WHOLE in gl.static_range(2):  # LLVM would turn an `if` into a mask on every block
        for count in range(IS_WHOLE, place.blocks if IS_WHOLE else 1):
            iteration, block = done.blocks + count, block_at(count, place, work, _KEYS)
            scale, new_scale = gl.load(key_scales + block), gl.load(value_scales + block)
            key = take(keys, iteration).permute((1, 0))
            logits = _wait(warpgroup_mma(query, key, zeros, use_acc=False, is_async=True))
            release(keys, iteration)
            if not IS_WHOLE:
                logits = masked(logits, place, block)
            p, row_max, new_unit = _probabilities(logits, query_scales * scale, row_max, out_layout)
            value = take(values, iteration).permute((1, 0))
            share = warpgroup_mma(p, value, gl.zeros_like(out), use_acc=False, is_async=True)
            p = gl.convert_layout(p, gl.DotOperandLayout(0, sum_layout, 4))
            total = warpgroup_mma(p, ones, gl.zeros_like(sums), use_acc=False, is_async=True)
            alpha = gl.exp2(unit - new_unit)
            share, total = warpgroup_mma_wait(0, [share, total])
            sums = sums * by_row(alpha, sums) + total
            out = out * by_row(alpha * (value_scale / new_scale), out) + share
            unit, value_scale = new_unit, new_scale
            release(values, iteration)
    release(queries, _GROUPS * done.tiles + GROUP)
    totals = gl.max(sums, 1)
    log_sums = gl.convert_layout(unit, totals.type.layout) + gl.log2(totals) - _OCTAVES_OF_PEAK
    return out * by_row(value_scale / totals, out), log_sums


@gluon.jit
def _probabilities(
    logits: gl.tensor, scale: gl.tensor, row_max: gl.tensor, out_layout: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Also the running maximum, and the weights' unit. That follows the block's own peak, so a
    block of many small weights is not rounded to zero beside a large one elsewhere."""
    largest = gl.convert_layout(_row_maximum(logits), row_max.type.layout, assert_trivial=True)
    peak = rounded_product(largest, scale)
    row_max = gl.maximum(row_max, peak)
    unit = gl.maximum(peak, row_max - _OCTAVES_OF_UNIT)
    slope = gl.minimum(8 * scale, _LARGEST_OFFSET / gl.maximum(gl.abs(largest), 0.125))
    slope = slope.to(gl.float16)
    exact = _CODE_OF_PEAK + 8 * gl.maximum(peak - unit, -_OCTAVES_OF_FP8) - largest * slope
    offset = exact.to(gl.float16)

    # The values' keys are in this order too, so no weight leaves its thread.
    logits = logits.reshape([ROWS, _KEYS // 16, 2, 4, 2]).permute([0, 1, 3, 2, 4])
    layout: gl.constexpr = gl.DotOperandLayout(0, out_layout, 4)
    logits = gl.convert_layout(logits.reshape([ROWS, _KEYS]), layout, assert_trivial=True)
    p = gl.inline_asm_elementwise(
        """{
        .reg .b32 low, high, code_of_zero;
        mov.b32 code_of_zero, 0x64006400;
        fma.rn.f16x2 low, $1, $3, $5;
        fma.rn.f16x2 high, $2, $4, $6;
        max.f16x2 low, low, code_of_zero;
        max.f16x2 high, high, code_of_zero;
        prmt.b32 $0, low, high, 0x6420;
        }""",
        "=r,r,r,r,r,r,r",
        [logits, by_row(slope, logits), by_row(offset, logits)],
        gl.float8e4nv,
        is_pure=True,
        pack=4,
    )
    return p, row_max, unit - (offset - exact) / 8 + 0 * peak  # a NaN must reach the output


@gluon.jit
def _pairs(halves: gl.tensor) -> gl.tensor:
    """Neighbouring float16 values as one integer, which is how a register holds them."""
    low, high = gl.split(halves.reshape([ROWS, _KEYS // 2, 2]).to(gl.uint16, bitcast=True))
    return low.to(gl.uint32) | (high.to(gl.uint32) << 16)


@gluon.jit
def _unpaired(pairs: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    low, high = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (gl.float16, gl.float16), True, 1
    )
    return low, high


@gluon.jit
def _larger_pair(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("max.f16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.uint32, True, 1)


@gluon.jit
def _row_maximum(halves: gl.tensor) -> gl.tensor:
    low, high = _unpaired(gl.reduce(_pairs(halves), 1, _larger_pair))
    return gl.maximum(low.to(gl.float32), high.to(gl.float32))


@builtin
def _registers_of(pending: Any, _semantic: Any = None) -> gl.tensor:
    return gl.tensor(pending.handle, pending.type.tensor_type)


@gluon.jit
def _wait(pending: gl.base_value) -> gl.tensor:
    """Gluon would split the pairs before the wait, and ptxas then serialises every product."""
    halves = _registers_of(pending)
    low, high = _unpaired(warpgroup_mma_wait(0, [_pairs(halves)]))
    logits = gl.join(low, high).reshape([ROWS, _KEYS])
    return gl.convert_layout(logits, halves.type.layout, assert_trivial=True)
