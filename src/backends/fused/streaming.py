"""Keep blocks' weights in pinned host memory, and copy each to the GPU ahead of its turn."""

import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import triton
from torch import Tensor, nn

from ...toolkit.fused.dense import matrix_of, stored_weight
from ...toolkit.models import merged

_SLOTS = 2
_ALIGNMENT = 512
_LARGEST_CHUNK = 2**31

Linears = Mapping[nn.Module, Sequence[nn.Module]]
"""Those of each block, in the order in which the blocks run."""


def blocks_to_stream(blocks: Linears, resident_bytes: float) -> Linears:
    """Those that stay are spread evenly, so that the copies go on while they run."""
    sizes = {block: _size_of(linears) for block, linears in blocks.items()}
    share, allowed, streamed = resident_bytes / sum(sizes.values()), 0.0, {}
    for block, size in sizes.items():
        allowed += size * share
        if size <= allowed:
            allowed -= size
        else:
            streamed[block] = blocks[block]
    return streamed


class HostMemory:
    """Pinned, in a few large chunks, since torch rounds each allocation up to a power of two."""

    def __init__(self, blocks: Linears, device: torch.device) -> None:
        self._is_pinned = device.type == "cuda"
        self._chunk_size = min(_LARGEST_CHUNK, sum(map(_size_of, blocks.values())))
        self._chunks: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._room = torch.empty(0, dtype=torch.uint8, device="cpu")

    def holds(self, tensor: Tensor) -> bool:
        return type(tensor) in (Tensor, nn.Parameter) and tensor.untyped_storage() in self._chunks

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        size = _aligned(count * dtype.itemsize)
        if size > len(self._room):
            chunk = triton.next_power_of_2(max(size, self._chunk_size))
            self._room = self._room.new_empty(chunk, pin_memory=self._is_pinned)
            self._chunks.add(self._room.untyped_storage())
        start, self._room = self._room.storage_offset(), self._room[size:]
        # Not a view of the chunk, which may have been made in another inference mode.
        whole = torch.empty(0, dtype=dtype, device="cpu").set_(self._room.untyped_storage())
        return whole.narrow(0, start // dtype.itemsize, count).view(shape)


class _Slot:
    """Room on the GPU for one block."""

    def __init__(self, size: int, device: torch.device) -> None:
        with torch.inference_mode(False):  # or no call outside that mode could write to it
            self.memory = torch.empty(size, dtype=torch.uint8, device=device)
        self.filled, self.free = (torch.get_device_module(device).Event() for _ in range(2))
        self.free.record()  # its memory may be in use until here
        self.turn: int | None = None


class Streaming:
    """A block always gets the same slot, so its matmuls and its CUDA graph have fixed addresses."""

    def __init__(self, blocks: Linears, host: HostMemory, device: torch.device) -> None:
        self._host, self._runtime = host, torch.get_device_module(device)
        self._turns = {
            module: turn
            for turn, (block, linears) in enumerate(blocks.items())
            for module in (block, *linears)
        }
        size = max(map(_size_of, blocks.values()))
        self._slots = [_Slot(size, device) for _ in range(_SLOTS)]
        self._copies: list[list[tuple[Tensor, Tensor]]] = [[] for _ in blocks]
        self._stream = self._runtime.Stream()

    def matrix_of(self, linears: Sequence[Any]) -> Tensor:
        """Where the weights of these layers will be, side by side, during their block's turn."""
        if (turn := self._turns.get(linears[0])) is None:
            return matrix_of(linears)
        parts = [*map(stored_weight, linears)]
        source = merged(parts, None if all(map(self._host.holds, parts)) else self._host.empty)
        start = sum(_aligned(each.nbytes) for each, _ in self._copies[turn])
        room = self._slots[turn % _SLOTS].memory[start : start + source.nbytes]
        matrix = room.view(source.dtype).view(source.shape)
        self._copies[turn].append((matrix, source))
        return matrix

    @contextmanager
    def around_call(self) -> Iterator[None]:
        """No copy outlasts it, since the caller may then write to the weights."""
        try:
            yield
        finally:
            for slot in self._slots:
                slot.filled.synchronize()
                slot.turn = None

    @contextmanager
    def around_block(self, block: nn.Module) -> Iterator[None]:
        if (turn := self._turns.get(block)) is None:
            for first, slot in enumerate(self._slots):
                if slot.turn is None:
                    self._fetch(first)
            yield
            return
        for ahead in range(_SLOTS):  # they are under way, unless a cache has skipped blocks
            self._fetch(turn + ahead)
        slot = self._slots[turn % _SLOTS]
        slot.filled.wait()
        try:
            yield
        finally:
            slot.free.record()
        self._fetch(turn + _SLOTS)

    def _fetch(self, turn: int) -> None:
        slot = self._slots[turn % _SLOTS]
        if turn < len(self._copies) and slot.turn != turn:
            with self._runtime.stream(self._stream):
                slot.free.wait()
                for matrix, source in self._copies[turn]:
                    matrix.copy_(source, non_blocking=True)
                slot.filled.record()
            slot.turn = turn


def _size_of(linears: Sequence[nn.Module]) -> int:
    return sum(_aligned(stored_weight(each).nbytes) for each in linears)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
