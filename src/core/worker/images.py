"""Compare two pictures."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from PIL.Image import Image


def psnr_db(image: Image, original: Image) -> float | None:
    """Infinite for identical pictures, and None for pictures of different sizes."""
    if image.size != original.size:
        return None
    mean_square = (_pixels(image) - _pixels(original)).square().mean().item()
    return 10 * math.log10(255**2 / mean_square) if mean_square else math.inf


def _pixels(image: Image) -> torch.Tensor:
    return torch.frombuffer(bytearray(image.convert("RGB").tobytes()), dtype=torch.uint8).double()
