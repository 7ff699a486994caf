"""Copy each block that stays on the host to the GPU, ahead of its turn."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .placement import SLOTS, Placement, aligned, size_of


class _Slot:
    """Room on the GPU for one block."""

    def __init__(self, size: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.memory = torch.empty(size, dtype=torch.uint8, device=device)
        self.filled, self.free = (torch.get_device_module(device).Event() for _ in range(2))
        self.free.record()  # its memory may be in use until here
        self.turn: int | None = None


class Streaming:
    """A block always gets the same slot, so its matmuls and its CUDA graph have fixed addresses."""

    def __init__(self, placement: Placement) -> None:
        blocks, device = placement.streamed, placement.device
        self._placement, self._runtime = placement, torch.get_device_module(device)
        self._turns = {
            module: turn
            for turn, (block, linears) in enumerate(blocks.items())
            for module in (block, *linears)
        }
        size = max(map(size_of, blocks.values()), default=0)
        self._slots = [_Slot(size, device) for _ in range(SLOTS)]
        self._copies: list[list[tuple[Tensor, Tensor]]] = [[] for _ in blocks]
        self._stream = self._runtime.Stream()

    def matrix_of(self, linears: Sequence[nn.Module]) -> Tensor:
        """Where the weights of these layers will be, side by side, during their block's turn."""
        source = self._placement.matrix_of(linears)
        if (turn := self._turns.get(linears[0])) is None:
            return source
        start = sum(aligned(each.nbytes) for each, _ in self._copies[turn])
        with torch.inference_mode(False):  # or no call outside that mode could write to it
            room = self._slots[turn % SLOTS].memory[start : start + source.nbytes]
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
        for ahead in range(SLOTS):  # they are under way, unless a cache has skipped blocks
            self._fetch(turn + ahead)
        slot = self._slots[turn % SLOTS]
        slot.filled.wait()
        try:
            yield
        finally:
            slot.free.record()
        self._fetch(turn + SLOTS)

    def _fetch(self, turn: int) -> None:
        slot = self._slots[turn % SLOTS]
        if turn < len(self._copies) and slot.turn != turn:
            with self._runtime.stream(self._stream):
                slot.free.wait()
                for matrix, source in self._copies[turn]:
                    matrix.copy_(source, non_blocking=True)
                slot.filled.record()
            slot.turn = turn
