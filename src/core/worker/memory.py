"""Peak memory over a stretch of work."""

import gc
import re
from pathlib import Path

import torch

_PROCESS = Path("/proc/self")
_ORDINARY_POOL = (0, 0)


def release_unused(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


class MemoryMeter:
    """Measures from its creation: tensors on a GPU, or the whole process on a Linux CPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._was_reset = True
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            return
        try:
            (_PROCESS / "clear_refs").write_text("5")  # resets the resident high-water mark
        except OSError:
            self._was_reset = False

    def peak_bytes(self) -> int | None:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device) + self._held_by_cuda_graphs()
        if not self._was_reset:
            return None
        match = re.search(r"VmHWM:\s+(\d+) kB", (_PROCESS / "status").read_text())
        return int(match[1]) * 1024 if match else None

    def device_bytes(self) -> int | None:
        if self._device.type != "cuda":
            return None
        free, total = torch.cuda.mem_get_info(self._device)
        return total - free

    def _held_by_cuda_graphs(self) -> int:
        """A replay allocates nothing, yet its intermediates occupy the graph's private pool."""
        return sum(
            segment["total_size"] - segment["allocated_size"]
            for segment in torch.cuda.memory_snapshot()
            if segment["device"] == self._device.index
            and tuple(segment["segment_pool_id"]) != _ORDINARY_POOL
        )
