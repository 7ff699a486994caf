"""Launch kernels, or find out which ones some work needs and compile those side by side."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

import torch
import triton

T = TypeVar("T")

_requested: ContextVar[dict[Any, None] | None] = ContextVar("requested kernels", default=None)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    kwargs["enable_fp_fusion"] = True  # Triton 3.10 turns it off
    if (requested := _requested.get()) is None:
        kernel[grid](*args, **kwargs)
    else:
        requested[kernel.run(*args, grid=grid, warmup=True, **kwargs)] = None


def is_rehearsal() -> bool:
    """Whether launches are being left out, by `compile_kernels_of`."""
    return _requested.get() is not None


def made_current(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current GPU, whichever holds the tensors."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def compile_kernels_of(work: Callable[[], object]) -> None:
    """Runs `work` with its launches left out, so it must keep nothing that it computes.

    Triton compiles in other threads, while this one sets up cuBLAS and cuDNN.
    """
    requested: dict[Any, None] = {}

    def request_kernels() -> None:
        _requested.set(requested)
        # A kernel that fails here is compiled again by its launch, which reports the error.
        with triton.AsyncCompileMode(pool, ignore_errors=True):
            work()

    gpu = torch.cuda.current_device()
    with compiling_threads(initializer=torch.cuda.set_device, initargs=(gpu,)) as pool:
        copy_context().run(request_kernels)  # if interrupted, Triton leaves its mode switched on
        new = [
            k.result(ignore_errors=True) for k in requested if isinstance(k, triton.FutureKernel)
        ]
        # Giving a kernel a grid builds its launcher, which takes as long as compiling it.
        list(pool.map(lambda kernel: kernel[1, 1, 1], filter(None, new)))


def run_in_threads(calls: Iterable[Callable[[], T]]) -> list[T]:
    """For calls that each compile a kernel."""
    with compiling_threads() as pool:
        return list(pool.map(lambda call: call(), calls))


@contextmanager
def compiling_threads(**options: Any) -> Iterator[ThreadPoolExecutor]:
    """Triton's compiles would leave warning filters behind in them."""
    with warnings.catch_warnings(), ThreadPoolExecutor(**options) as pool:
        yield pool
