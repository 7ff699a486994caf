"""Rings of buffers in shared memory, which one warp fills by TMA while the others compute."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..tiles import TMA_ALIGNMENT, is_tma_aligned

# Later releases of Triton have the shorter names.
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_HAS_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))
_shared_layout = functools.cache(gl.NVMMASharedLayout)  # a quarter of a launch's time on the host


class Ring(NamedTuple):
    """Barriers say when each buffer is full and when it is free."""

    buffers: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


def make_tma_descriptor(x: Tensor, rows: int, columns: int, layers: int = 1) -> TensorDescriptor:
    """TMA reads zeros past a tensor's edge and writes nothing there, so it needs no masks."""
    x = x if is_tma_aligned(x) else x.clone(memory_format=torch.contiguous_format)
    steps = zip(x.shape[:-1], x.stride(), strict=False)
    strides = [*(step if size > 1 else TMA_ALIGNMENT for size, step in steps), 1]
    size = x.element_size()
    layout = _shared_layout(min(128, columns * size), 8 * size, rank=x.dim())
    block = [1, 1, layers, rows, columns][-x.dim() :]
    return TensorDescriptor(x, list(x.shape), strides, block, layout)


@gluon.constexpr_function
def mma_layout(warps: int, columns: int, operands: gl.dtype) -> gl.NVMMADistributedLayout:
    """Of a product in which each warp has 16 rows, and an instruction this many columns."""
    depth = 256 // operands.primitive_bitwidth
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, depth])


@gluon.jit
def ring_for(source: tma.tensor_descriptor, SLOTS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    shape: gl.constexpr = [SLOTS] + source.block_type.shape
    buffers = gl.allocate_shared_memory(source.dtype, shape, source.layout)
    return Ring(buffers, barriers(SLOTS, 1), barriers(SLOTS, READERS))


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    memory = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(memory.index(index), count=ARRIVALS)
    return memory


@gluon.jit
def as_block_of(
    source: tma.tensor_descriptor, buffer: gl.shared_memory_descriptor
) -> gl.shared_memory_descriptor:
    """A buffer for another tensor's blocks, which have as many bytes."""
    if source.dtype != buffer.dtype:
        if _HAS_REINTERPRET:
            buffer = buffer.reinterpret(source.dtype, source.block_type.shape, source.layout)
        else:
            buffer = buffer._reinterpret(source.dtype, source.block_type.shape, source.layout)
    return buffer


@gluon.jit
def fill(ring: Ring, iteration: gl.tensor, source: tma.tensor_descriptor, place: gl.tuple) -> None:
    """`iteration` counts the blocks that have gone through the ring."""
    buffers, full, free = ring
    slot, phase = iteration % buffers.shape[0], iteration // buffers.shape[0]
    mbarrier.wait(free.index(slot), (phase & 1) ^ 1)
    mbarrier.expect(full.index(slot), source.block_type.nbytes)
    async_load(source, place, full.index(slot), buffers.index(slot))


@gluon.jit
def take(ring: Ring, iteration: gl.tensor) -> gl.shared_memory_descriptor:
    buffers, full, _ = ring
    slot, phase = iteration % buffers.shape[0], iteration // buffers.shape[0]
    mbarrier.wait(full.index(slot), phase & 1)
    return buffers.index(slot).reshape([buffers.shape[-2], buffers.shape[-1]])


@gluon.jit
def release(ring: Ring, iteration: gl.tensor) -> None:
    buffers, _, free = ring
    mbarrier.arrive(free.index(iteration % buffers.shape[0]))
