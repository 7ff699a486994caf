"""Peak memory over a stretch of work, with that of the processes that a backend has started."""

import gc
import re
from collections import Counter
from functools import lru_cache
from pathlib import Path

import torch

from .descendants import PROC, descendants, read

_PROCESS = PROC / "self"
_ORDINARY_POOL = (0, 0)
_MAPPED_BY_A_CONTEXT = (b"/dev/nvidia-uvm", b"/dev/dxg")  # the second under WSL
_COMPILE_WORKER = b"_inductor/compile_worker"

_outside_torch_bytes: dict[torch.device, int] = {}
"""What else a GPU held before the backend took any: this process's context, and other users."""


def release_unused(device: torch.device, has_own_allocator: bool = False) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        if not (has_own_allocator or _children_use_a_gpu()):
            _outside_torch_bytes[device] = _used_outside_torch(device)


class MemoryMeter:
    """Measures from its creation: tensors on a GPU, or whole processes on a Linux CPU."""

    def __init__(self, device: torch.device, has_own_allocator: bool = False) -> None:
        self._device, self._has_own_allocator = device, has_own_allocator
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            return
        self._was_reset = _reset_peak(_PROCESS)
        for child in descendants():
            _reset_peak(child)

    def peak_bytes(self) -> int | None:
        if self._device.type == "cuda":
            own = torch.cuda.max_memory_allocated(self._device) + self._held_by_cuda_graphs()
            return own + self._held_outside_torch()
        peak = _sizes(_PROCESS / "status")["VmHWM"]
        return peak + _peak_of_children() if self._was_reset and peak else None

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

    def _held_outside_torch(self) -> int:
        """From the whole device's use, since a container may have no figures for each process."""
        if not (self._has_own_allocator or _children_use_a_gpu()):
            return 0
        return max(0, _used_outside_torch(self._device) - _outside_torch_bytes.get(self._device, 0))


def _used_outside_torch(device: torch.device) -> int:
    free, total = torch.cuda.mem_get_info(device)
    return total - free - torch.cuda.memory_reserved(device)


def _children_use_a_gpu() -> bool:
    """Inductor's compile workers never do, and there are too many to read the maps of each."""
    children = (each for each in descendants() if _COMPILE_WORKER not in read(each / "cmdline"))
    maps = (read(child / "maps") for child in children)
    return any(file in mapped for mapped in maps for file in _MAPPED_BY_A_CONTEXT)


def _reset_peak(process: Path) -> bool:
    try:
        (process / "clear_refs").write_text("5")  # resets the resident high-water mark
    except OSError:
        return False
    return True


def _peak_of_children() -> int:
    """What they hold now, and what each has held beyond that since its peak was reset."""
    sizes = {child: _sizes(child / "status") for child in descendants()}
    if not sizes:
        return 0
    held = _resident_in_children(tuple((child, each["VmRSS"]) for child, each in sizes.items()))
    return held + sum(each["VmHWM"] - each["VmRSS"] for each in sizes.values())


@lru_cache(maxsize=1)  # the kernel visits every page, so ask again only when a size has changed
def _resident_in_children(children: tuple[tuple[Path, int], ...]) -> int:
    """The pages that this process does not have too, each counted once."""
    own = _sizes(_PROCESS / "smaps_rollup")
    theirs = sum((_sizes(child / "smaps_rollup") for child, _ in children), Counter[str]())
    # The first misses what children share with each other, and the second what strangers share.
    private = theirs["Private_Clean"] + theirs["Private_Dirty"]
    return max(private, theirs["Pss"] + own["Pss"] - own["Rss"])


def _sizes(file: Path) -> Counter[str]:
    found = re.findall(rb"^(\w+):\s+(\d+) kB", read(file), re.M)
    return Counter({name.decode(): int(size) * 1024 for name, size in found})
