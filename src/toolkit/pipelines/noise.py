"""Noise that is the same under every torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def portable_noise(seed: int) -> Iterator[torch.Generator]:
    """A new generator, whose draws by `torch.randn` are made in float32 and then rounded.

    In 16 bits, the same seed gives other values under torch 2.4 than under 2.13. Pipelines and
    schedulers choose the dtype themselves, so it can only be changed here.
    """
    ours, randn = torch.Generator().manual_seed(seed), torch.randn

    def rounded_randn(*size: Any, **kwargs: Any) -> torch.Tensor:
        dtype = kwargs.get("dtype")
        if kwargs.get("generator") is ours and dtype in (torch.bfloat16, torch.float16):
            kwargs["dtype"] = torch.float32
            return randn(*size, **kwargs).to(dtype)
        return randn(*size, **kwargs)

    torch.randn = rounded_randn
    try:
        yield ours
    finally:
        torch.randn = randn
