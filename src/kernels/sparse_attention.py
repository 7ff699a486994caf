"""Choose the blocks of keys that each tile of queries takes, and stand in for the others.

A block that is left out stays in the softmax as its mean key and mean value, counted once for each
of its tokens. This follows Sol-Attn (arXiv 2607.24027).
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .key_mask import KeptKeys, ListedKeys, count_of, load_tokens, place_of, token_pointers
from .launching import is_rehearsal, launch
from .quantise_heads import SAMPLED_KEYS, sampled_keys
from .sparsity import KEY_BLOCK, ROWS, Sparsity, tile_rows
from .tiles import Heads, Pointer, heads_of, times

FEWEST_TOKENS = 8192
"""With fewer, choosing the blocks takes much of the time that it saves."""
_TEXT_SHARE = 8
_NEIGHBOURS = tl.constexpr(64)
"""Tokens before and after a tile's own, which it always takes."""
_BLOCKS_A_WARP = 512
_HIGHEST = tl.constexpr(2**31 - 1)
_POOLED_KEYS = tl.constexpr(64)


@dataclass
class Plan:
    """For the long attention in one call of a model."""

    density: float
    """The share of the blocks that a tile takes, unless its neighbours and the text are more."""
    dense_layers: int = 0
    """How many more stay dense."""
    text_tokens: Callable[[Tensor], int] = lambda query: 0
    """So many at either end attend to all tokens, and all attend to them."""
    skipped_flops: Tensor | None = None


current_plan: ContextVar[Plan | None] = ContextVar("plan of sparse attention", default=None)


def is_long(query: Tensor, key: Tensor) -> bool:
    """The first tokens may have no queries, as a text whose keys were kept has none."""
    queries, keys = query.shape[2], key.shape[2]
    return queries >= FEWEST_TOKENS and 0 <= keys - queries <= keys // _TEXT_SHARE


def plan_for(query: Tensor, key: Tensor) -> Plan | None:
    """The one in force, unless this call stays dense."""
    if not is_long(query, key) or is_rehearsal():
        return None
    if query.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph would freeze which steps of sparse-attention are dense")
    if (plan := current_plan.get()) and plan.dense_layers:
        plan.dense_layers -= 1
        return None
    return plan


def attend_sparsely(
    tensors: tuple[Tensor, Tensor, Tensor, Tensor],
    scale: float,
    kept: KeptKeys | None,
    operands: torch.dtype,
    plan: Plan,
    attend: Callable[[Sparsity], None],
) -> None:
    """`tensors` are the query, key, value and output. `attend` runs a kernel for those operands."""
    query, key, value, out = tensors
    (batch, heads, tokens, head_dim), block = query.shape, KEY_BLOCK[operands]
    sizes = {"TILE_ROWS": tile_rows(operands, head_dim), "BLOCK": block, "HEAD_DIM": head_dim}
    # The kernel's sums are of keys without their centre, where it has them in 8 bits.
    keys = _pooled(key, kept, block, key.dtype, is_centred=operands.itemsize == 1)
    with torch.autocast(query.device.type, enabled=False):
        scores = _pooled(query, None, sizes["TILE_ROWS"], torch.float32) @ keys.float().mT
    is_chosen, table = _choose(scores, kept, plan, query, sizes)
    log_sums = query.new_empty(batch, heads, tokens, dtype=torch.float32)
    attend(Sparsity(table, log_sums))
    launch(
        _add_pooled,
        (batch * heads, triton.cdiv(tokens, ROWS.value)),
        heads_of(query),
        keys,
        _pooled(value, kept, block, value.dtype),
        kept,
        is_chosen,
        log_sums,
        heads_of(out),
        scale / math.log(2),
        heads,
        tokens,
        **sizes,
        num_stages=1,  # so that three programs fit a multiprocessor
        maxnreg=168,
    )


def _choose(
    scores: Tensor, kept: KeptKeys | None, plan: Plan, query: Tensor, sizes: dict[str, int]
) -> tuple[Tensor, ListedKeys]:
    """The blocks of each tile, as a mask like `scores` and as the kernels' table."""
    batch, heads, tiles, blocks = scores.shape
    is_chosen = scores.new_empty(scores.shape, dtype=torch.bool)
    table = ListedKeys(*(query.new_empty(scores.shape[:n], dtype=torch.int32) for n in (4, 3)))
    if plan.skipped_flops is None:
        plan.skipped_flops = query.new_zeros((), dtype=torch.int64)
    padded = max(triton.next_power_of_2(blocks), _BLOCKS_A_WARP)
    launch(
        _choose_blocks,
        (batch * heads, tiles),
        scores,
        kept,
        is_chosen,
        table,
        plan.skipped_flops,
        math.ceil(plan.density * blocks),
        plan.text_tokens(query),
        heads,
        query.shape[2],
        **sizes,
        PADDED_BLOCKS=padded,
        num_warps=min(padded // _BLOCKS_A_WARP, 8),
    )
    return is_chosen, table


def _pooled(
    x: Tensor, kept: KeptKeys | None, block: int, dtype: torch.dtype, is_centred: bool = False
) -> Tensor:
    batch, heads, tokens, head_dim = x.shape
    out = x.new_empty(batch, heads, triton.cdiv(tokens, block), head_dim, dtype=dtype)
    sizes = {"IS_CENTRED": is_centred, "BLOCK": block, "HEAD_DIM": head_dim}
    launch(_pool, (batch * heads, out.shape[2]), heads_of(x), kept, out, heads, tokens, **sizes)
    return out


@triton.jit(do_not_specialize=["wanted", "text", "heads", "tokens"])
def _choose_blocks(
    scores: Pointer,
    kept: tl.tuple,
    mask: Pointer,
    table: ListedKeys,
    skipped_flops: Pointer,
    wanted: tl.tensor,
    text: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    TILE_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    """For one tile: its neighbours, the text, and then the best blocks until it has `wanted`."""
    tile = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    block, blocks = tl.arange(0, PADDED_BLOCKS), tl.cdiv(tokens, BLOCK)
    count, start = tl.maximum(count_of(kept, heads, tokens), 1), tl.program_id(1) * TILE_ROWS
    exists, end = block * BLOCK < count, start + TILE_ROWS
    first = place_of(block * BLOCK, kept, heads, tokens, exists)
    last = place_of(tl.minimum(block * BLOCK + BLOCK, count) - 1, kept, heads, tokens, exists)
    is_forced = (last >= start - _NEIGHBOURS) & (first < end + _NEIGHBOURS)
    is_forced |= (first < text) | (last >= tokens - text)
    wanted = tl.cdiv(wanted * tl.cdiv(count, BLOCK), blocks)  # of those that a mask leaves
    if start < text or tl.minimum(end, tokens) > tokens - text:
        wanted = blocks

    # As integers in the same order, whose cut-off is then found bit by bit.
    bits = tl.load(scores + tile * blocks + block, exists, other=0.0).to(tl.int32, bitcast=True)
    ranks = tl.where(bits < 0, bits ^ _HIGHEST, bits) >> 1
    ranks, cut_off = tl.where(is_forced, _HIGHEST, ranks + 2**30), 0
    for bit in range(31):
        raised = cut_off | 2**30 >> bit
        is_enough = tl.sum((exists & (ranks >= raised)).to(tl.int32), 0) >= wanted
        cut_off = tl.where(is_enough, raised, cut_off)
    is_chosen = exists & (ranks >= cut_off)

    places = tl.cumsum(is_chosen.to(tl.int32), 0)
    tl.store(mask + tile * blocks + block, is_chosen, block < blocks)
    tl.store(table.tokens + tile * blocks + places - 1, block, is_chosen)
    tl.store(table.counts + tile, tl.max(places, 0))
    left_out = tl.sum((exists & ~is_chosen).to(tl.int64), 0)
    tl.atomic_add(skipped_flops, left_out * (4 * TILE_ROWS * BLOCK * HEAD_DIM), sem="relaxed")


@triton.jit(do_not_specialize=["heads", "tokens"])
def _pool(
    x: Heads,
    kept: tl.tuple,
    out: Pointer,
    heads: tl.tensor,
    tokens: tl.tensor,
    IS_CENTRED: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    first, total = tl.program_id(1) * BLOCK, tl.zeros([ROWS, HEAD_DIM], tl.float32)
    for start in tl.static_range(0, BLOCK, ROWS):
        token = first + start + tl.arange(0, ROWS)
        total += load_tokens(x, kept, heads, token, tokens, HEAD_DIM).to(tl.float32)
    count = tl.maximum(tl.minimum(count_of(kept, heads, tokens) - first, BLOCK), 1)
    mean = tl.sum(total, 0) / count
    if IS_CENTRED:
        sampled = sampled_keys(x, kept, heads, tokens, HEAD_DIM)
        mean -= tl.sum(sampled.to(tl.float32), 0) / SAMPLED_KEYS
    row = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tl.store(out + row * HEAD_DIM + tl.arange(0, HEAD_DIM), mean)


@triton.jit(do_not_specialize=["heads", "tokens"])
def _add_pooled(
    query: Heads,
    keys: Pointer,
    values: Pointer,
    kept: tl.tuple,
    is_chosen: Pointer,
    log_sums: Pointer,
    output: Heads,
    scale: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    TILE_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """An online softmax that carries on from the kernel's result, whose weight is 1 at first."""
    head, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS
    token, feature = first + tl.arange(0, ROWS), tl.arange(0, HEAD_DIM)[None, :]
    blocks, count = tl.cdiv(tokens, BLOCK), count_of(kept, heads, tokens)
    is_chosen += (head * tl.cdiv(tokens, TILE_ROWS) + first // TILE_ROWS) * blocks
    queries = load_tokens(query, None, heads, token, tokens, HEAD_DIM)
    out = load_tokens(output, None, heads, token, tokens, HEAD_DIM).to(tl.float32)
    row_max = tl.load(log_sums + head * tokens + token, token < tokens, other=0.0)
    sums = tl.full([ROWS], 1.0, tl.float32)
    for start in range(0, blocks, _POOLED_KEYS):
        block = start + tl.arange(0, _POOLED_KEYS)
        place, inside = (head * blocks + block[:, None]) * HEAD_DIM + feature, block < blocks
        sizes = tl.minimum(count - block * BLOCK, BLOCK)
        is_pooled = (tl.load(is_chosen + block, inside, other=1) == 0) & (sizes > 0)
        logits = times(queries, tl.load(keys + place, inside[:, None], other=0.0).T) * scale
        logits += tl.log2(tl.maximum(sizes, 1).to(tl.float32))[None, :]
        logits = tl.where(is_pooled[None, :], logits, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        alpha, p = tl.exp2(row_max - new_max), tl.exp2(logits - new_max[:, None])
        pooled = tl.load(values + place, inside[:, None], other=0.0)
        out = times(p.to(pooled.dtype), pooled, out * alpha[:, None])
        sums, row_max = sums * alpha + tl.sum(p, 1), new_max
    pointers = token_pointers(output, heads, token, HEAD_DIM)
    tl.store(pointers, out * (1 / sums)[:, None], (token < tokens)[:, None])
