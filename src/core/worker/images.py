"""What a generation drew: save it, and compare it with eager's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..contract.workload import Workload
from ..protocol import IMAGE_FILE, VIDEO_FILE

if TYPE_CHECKING:
    from PIL.Image import Image

_VIDEO_SIDE = 384
_FRAME_MS = 62


def pixels_of(workload: Workload, output: Any) -> torch.Tensor | None:
    """Of the picture, or of every frame of a video."""
    pictures = workload.frames(output) or [each for each in [workload.image(output)] if each]
    return pixels(pictures) if pictures else None


def pixels(pictures: Sequence[Image]) -> torch.Tensor:
    data = bytearray().join(picture.convert("RGB").tobytes() for picture in pictures)
    return torch.frombuffer(data, dtype=torch.uint8).view(len(pictures), pictures[0].height, -1)


def psnr_db(frames: torch.Tensor, originals: torch.Tensor) -> float | None:
    """Infinite for identical pixels, and None if the sizes differ."""
    if frames.shape != originals.shape:
        return None
    pairs = zip(frames, originals, strict=True)
    mean_square = sum((a.double() - b).square().mean().item() for a, b in pairs) / len(frames)
    return 10 * math.log10(255**2 / mean_square) if mean_square else math.inf


def save_pictures(workload: Workload, output: Any, folder: Path) -> None:
    if image := workload.image(output):
        image.save(folder / IMAGE_FILE, compress_level=1)
    if len(frames := [frame.convert("RGB") for frame in workload.frames(output)]) > 1:
        for frame in frames:
            frame.thumbnail((_VIDEO_SIDE, _VIDEO_SIDE))
        first, *rest = frames
        # Lossless, since the report shows differences; `quality` is then the effort.
        encoding = {"lossless": True, "quality": 0, "method": 0, "duration": _FRAME_MS}
        first.save(folder / VIDEO_FILE, "webp", save_all=True, append_images=rest, **encoding)


def save_pair(originals: torch.Tensor, frames: torch.Tensor, file: Path) -> None:
    """Side by side. Of a video, the frame that differs most."""
    from PIL import Image

    pairs = zip(originals, frames, strict=True)
    both = torch.cat(
        max(pairs, key=lambda pair: pair[0].float().dist(pair[1].float()).item()), dim=1
    )
    Image.fromarray(both.unflatten(1, (-1, 3)).numpy()).save(file, compress_level=1)
