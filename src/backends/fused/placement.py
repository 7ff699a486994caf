"""Under the option `offload`: which blocks' matrices stay on the GPU, and which on the host."""

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
from torch import Tensor, nn

from ...toolkit.fused.dense import stored_weight
from ...toolkit.models import bytes_of, free_bytes, merged, weights_in

SLOTS = 2
"""Streamed blocks that are on the GPU at once."""

_GIB = 2**30
_ALIGNMENT = 512
_LARGEST_CHUNK = 2 * _GIB
_ACTIVATION_BYTES = 5 * _GIB
"""Decoding a picture of 1024x1024, or 81 frames at 480p, takes a little less."""

Linears = Mapping[nn.Module, Sequence[nn.Module]]
"""Those of each block, in the order in which the blocks run."""


def resident_bytes(
    offload: Any, model: nn.Module, blocks: Linears, device: torch.device, reserved_bytes: int
) -> float:
    if offload != "auto":
        return 0 if offload is True else float(offload * _GIB)
    torch.cuda.empty_cache()
    sizes = [*map(size_of, blocks.values())]
    is_there = all(each.device == device for each in weights_in(model))
    room = free_bytes(device) + (bytes_of(model) if is_there else 0)
    room -= max(_ACTIVATION_BYTES, reserved_bytes + _GIB) + bytes_of(model) - sum(sizes)
    return room if room >= sum(sizes) else max(0, room - SLOTS * max(sizes))


class Placement:
    def __init__(self, blocks: Linears, resident_bytes: float, device: torch.device) -> None:
        self.device, self.streamed = device, _blocks_to_stream(blocks, resident_bytes)
        self._on_host = {layer for linears in self.streamed.values() for layer in linears}
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._chunk_size = min(_LARGEST_CHUNK, sum(map(size_of, self.streamed.values())))
        self._room = torch.empty(0, dtype=torch.uint8, device="cpu")

    def holds(self, tensor: Tensor) -> bool:
        is_plain = type(tensor) in (Tensor, nn.Parameter)
        return is_plain and tensor.untyped_storage() in self._storages

    def matrix_of(self, linears: Sequence[nn.Module]) -> Tensor:
        """Their weights side by side, in their place."""
        parts = [*map(stored_weight, linears)]
        empty = self._on_the_host if linears[0] in self._on_host else self._on_the_gpu
        matrix = merged(parts, None if all(map(self.holds, parts)) else empty)
        self._storages.add(matrix.untyped_storage())
        return matrix

    def _on_the_gpu(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _on_the_host(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Pinned, in large chunks, since torch rounds each allocation up to a power of two."""
        count = math.prod(shape)
        if (size := aligned(count * dtype.itemsize)) > len(self._room):
            chunk = triton.next_power_of_2(max(size, self._chunk_size))
            is_pinned = self.device.type == "cuda"
            self._room = torch.empty(chunk, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
        start, self._room = self._room.storage_offset(), self._room[size:]
        # Not a view of the chunk, which may have been made in another inference mode.
        whole = torch.empty(0, dtype=dtype, device="cpu").set_(self._room.untyped_storage())
        return whole.narrow(0, start // dtype.itemsize, count).view(shape)


def size_of(linears: Sequence[nn.Module]) -> int:
    return sum(aligned(stored_weight(each).nbytes) for each in linears)


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _blocks_to_stream(blocks: Linears, resident_bytes: float) -> Linears:
    """Those that stay are spread evenly, so that the copies go on while they run."""
    sizes = {block: size_of(linears) for block, linears in blocks.items()}
    share, allowed, streamed = resident_bytes / sum(sizes.values()), 0.0, {}
    for block, size in sizes.items():
        allowed += size * share
        if size <= allowed:
            allowed -= size
        else:
            streamed[block] = blocks[block]
    return streamed
