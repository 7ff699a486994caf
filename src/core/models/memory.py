"""How much memory a model takes, and how much there is."""

from contextlib import suppress
from pathlib import Path

import torch

from .tensors import weights_in
from .torch_private import plain_tensors


def bytes_of(module: torch.nn.Module) -> int:
    return sum(part.nbytes for each in weights_in(module) for part in plain_tensors(each).values())


def free_bytes(device: torch.device) -> float:
    """Within any cap on this process or its container."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1)(device)
        return float(min(free, share * total - torch.cuda.memory_reserved(device)))
    import psutil  # a worker in another environment may lack it

    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no cgroup, or no limit
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return float(free)
