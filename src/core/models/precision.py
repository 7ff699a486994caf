"""Autocast, and whether float32 is computed as TF32. torch has two APIs for the latter."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch

_OPERATORS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv")


def matmul_precision() -> str:
    """In the words of `torch.set_float32_matmul_precision`, whichever API set it."""
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        backends: Any = torch.backends
        chosen = {backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision}
        return "medium" if "bf16" in chosen else "high" if "tf32" in chosen else "highest"


def autocast_dtype(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


@contextmanager
def without_tf32() -> Iterator[None]:
    cudnn = torch.backends.cudnn
    # torch 2.4 has only the older API.
    newer = attrgetter(*_OPERATORS)(torch.backends) if hasattr(cudnn, "conv") else ()
    with ExitStack() as stack:

        def change(read: Callable[[], Any], write: Callable[[Any], None], value: Any) -> None:
            with suppress(RuntimeError):  # the newer API is in use
                stack.callback(write, read())
                write(value)

        for settings in newer:  # restored last, since the older API writes to these too
            stack.callback(setattr, settings, "fp32_precision", settings.fp32_precision)
        change(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest")
        change(lambda: cudnn.allow_tf32, partial(setattr, cudnn, "allow_tf32"), False)
        for settings in newer:
            settings.fp32_precision = "ieee"
        yield
