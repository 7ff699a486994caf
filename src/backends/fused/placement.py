"""Under the option `offload`: which blocks' matrices stay on the GPU, and which on the host."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
import triton
from torch import Tensor, nn

from ... import Target
from ...toolkit.fused.dense import stored_weight
from ...toolkit.models import (
    accelerate_hooks,
    bytes_of,
    free_bytes,
    merged,
    offloading_device,
    weights_in,
)

SLOTS = 2
"""Streamed blocks that are on the GPU at once."""

_GIB = 2**30
_ALIGNMENT = 512
_LARGEST_CHUNK = 2 * _GIB
_ACTIVATION_BYTES = 5 * _GIB
"""Decoding a picture of 1024x1024, or 81 frames at 480p, takes a little less."""

Linears = Mapping[nn.Module, Sequence[nn.Module]]
"""Those of each block, in the order in which the blocks run."""


class Room(NamedTuple):
    """What a denoiser has to share the GPU with."""

    denoisers: int
    denoisers_left: int
    """Itself, and those that are placed after it."""
    reserved_bytes: int

    @classmethod
    def of(cls, pipeline: Any, targets: Sequence[Target]) -> dict[str, Self]:
        """For each denoiser. Parts on the host may all be moved later, and offloaded ones visit."""
        denoisers = {each.name: each.module for each in targets if each.method == "forward"}
        parts = [each for each in vars(pipeline).values() if isinstance(each, nn.Module)]
        parts = [each for each in parts if each not in denoisers.values()]
        visiting = [bytes_of(each) + _GIB for each in parts if accelerate_hooks(each)]
        coming = (w for each in parts if not offloading_device(each) for w in weights_in(each))
        reserved = sum(each.nbytes for each in coming if each.device.type == "cpu")
        reserved += max([_ACTIVATION_BYTES, *visiting])
        count = len(denoisers)
        return {name: cls(count, count - done, reserved) for done, name in enumerate(denoisers)}

    def resident_bytes(
        self, offload: Any, model: nn.Module, blocks: Linears, device: torch.device
    ) -> float:
        if offload != "auto":
            return 0 if offload is True else float(offload * _GIB / self.denoisers)
        torch.cuda.empty_cache()
        sizes = [*map(size_of, blocks.values())]
        is_there = all(each.device == device for each in weights_in(model))
        room = (free_bytes(device) - self.reserved_bytes) / self.denoisers_left
        room += sum(sizes) - (0 if is_there else bytes_of(model))
        return room if room >= sum(sizes) else max(0, room - SLOTS * max(sizes))


class Placement:
    def __init__(self, blocks: Linears, resident_bytes: float, device: torch.device) -> None:
        self.device, self.streamed = device, _blocks_to_stream(blocks, resident_bytes)
        self._on_host = {layer for linears in self.streamed.values() for layer in linears}
        self._placed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._fixed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """The storages that `to` does not move: those that are placed, and casts of them."""
        self._rooms: dict[torch.dtype, Tensor] = {}
        """What is left of the latest chunks. `torch.save` refuses one that has several dtypes."""

    def converted(self, tensor: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
        """`fn` is that of `Module._apply`. It may cast the blocks' matrices, but not move them."""
        is_plain = type(tensor) in (Tensor, nn.Parameter)
        if not is_plain or tensor.untyped_storage() not in self._fixed:
            return fn(tensor)
        cast = tensor.to(fn(tensor[:0]).dtype)
        self._fixed.add(cast.untyped_storage())
        return cast

    def matrix_of(self, linears: Sequence[nn.Module]) -> Tensor:
        """Their weights side by side, in their place."""
        parts = [*map(stored_weight, linears)]
        empty = self._on_the_host if linears[0] in self._on_host else self._on_the_gpu
        is_placed = all(each.untyped_storage() in self._placed for each in parts)
        matrix = merged(parts, None if is_placed else empty)
        for storages in (self._placed, self._fixed):
            storages.add(matrix.untyped_storage())
        return matrix

    def _on_the_gpu(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _on_the_host(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Pinned, in large chunks, since torch rounds each allocation up to a power of two."""
        count, room = math.prod(shape), self._rooms.get(dtype)
        if room is None or count > len(room):
            alike = (w for w in map(stored_weight, self._on_host) if w.dtype == dtype)
            waiting = sum(
                aligned(w.nbytes) for w in alike if w.untyped_storage() not in self._placed
            )
            size = triton.next_power_of_2(max(count * dtype.itemsize, min(waiting, _LARGEST_CHUNK)))
            is_pinned = self.device.type == "cuda"
            room = torch.empty(
                size // dtype.itemsize, dtype=dtype, device="cpu", pin_memory=is_pinned
            )
        self._rooms[dtype] = room[aligned(count * dtype.itemsize) // dtype.itemsize :]
        # Not a view of the chunk, which may have been made in another inference mode.
        whole = torch.empty(0, dtype=dtype, device="cpu").set_(room.untyped_storage())
        return whole.narrow(0, room.storage_offset(), count).view(shape)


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
