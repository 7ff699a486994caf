"""Kernels in Gluon, which is experimental. Each is imported only after `obstacle` has tried it."""

import functools
from collections.abc import Callable
from contextvars import Context

import torch
from torch import Tensor

from ..architectures import thresholds_for
from ..launching import compile_kernels_of


class FailedCheck(str):
    """The obstacle of a kernel that should have worked on this card."""


def obstacle(device: torch.device, check: Callable[[], tuple[float, float]]) -> str | None:
    """Why a kernel cannot be trusted here. `check` runs it, and gives its error and the limit."""
    if not thresholds_for(device):
        return "needs a Hopper GPU, such as an H100"
    try:
        with torch.cuda.device(device), torch.autocast("cuda", enabled=False):
            # In a context of their own, since this may be within a rehearsal.
            Context().run(compile_kernels_of, check)
            error, limit = Context().run(check)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # a change to Gluon can surface as any exception
        return FailedCheck(f"does not work with this Triton: {type(failure).__name__}")
    return None if error < limit else FailedCheck(f"is {error:.2g} off torch's result on this GPU")


def relative_error(got: Tensor, expected: Tensor) -> float:
    return float((got - expected).norm() / expected.norm())


@functools.cache
def programs_on(device: torch.device) -> int:
    """A persistent kernel runs one on each multiprocessor."""
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
