"""Pictures that go into a pipeline, and those that come out."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from ...core.errors import ConfigError
from .seeded import seeded_tensor

_PICTURE_ARGUMENT = re.compile(r"(^|_)(images?|video|frames|mask)$")
_FRAMES_SHOWN = 4
_BLOTCHES = 8

Size = tuple[int, int]


def opened_pictures(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that name picture files, with the pictures in place of their paths."""

    def opened(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [opened(name, item) for item in value]
        try:
            with Image.open(value) as picture:
                return ImageOps.exif_transpose(picture).convert("RGB")
        except (OSError, ValueError, AttributeError) as error:
            raise ConfigError(f"call.{name}: cannot open {value!r} as a picture: {error}") from None

    return {
        name: opened(name, value)
        for name, value in arguments.items()
        if _PICTURE_ARGUMENT.search(name) and isinstance(value, str | list)
    }


def seeded_picture(name: str, size: Size, seed: int) -> Image.Image:
    """Smooth blotches, or for a mask, hard ones."""
    noise = seeded_tensor((_BLOTCHES, _BLOTCHES, 3), seed, name, torch.device("cpu"), torch.float32)
    picture = Image.fromarray((noise * 70 + 128).byte().numpy())
    picture = picture.resize(size, Image.Resampling.BICUBIC)
    return picture.convert("L").point(lambda v: 255 * (v > 127)) if "mask" in name else picture


def seeded_input(name: str, size: Size, seed: int, frames: int) -> Any:
    """What the argument of this name takes: a picture, a list of one, or a video's frames."""
    if name.endswith("video"):
        return [seeded_picture(f"{name}/{index}", size, seed) for index in range(frames)]
    picture = seeded_picture(name, size, seed)
    return [picture] if name == "images" else picture


def videos_in(output: Any) -> list[list[Image.Image]]:
    """The frames of each video of the batch. Latents have none."""
    videos = getattr(output, "frames", None)
    frames = [
        [_as_picture(frame) for frame in video] for video in (() if videos is None else videos)
    ]
    return [[frame for frame in video if frame] for video in frames if any(video)]


def pictures_in(output: Any) -> list[Image.Image]:
    """The images of a batch, or a few frames of the first video."""
    if (videos := getattr(output, "frames", None)) is not None:
        frames = videos[0]
        chosen = np.linspace(0, len(frames) - 1, min(_FRAMES_SHOWN, len(frames))).round()
        candidates = [frames[int(index)] for index in chosen]
    else:
        images = getattr(output, "images", None)
        candidates = [] if images is None else list(images)
    return [picture for candidate in candidates if (picture := _as_picture(candidate))]


def side_by_side(pictures: list[Image.Image]) -> Image.Image:
    width, height = pictures[0].size
    strip = Image.new("RGB", (width * len(pictures), height))
    for position, picture in enumerate(pictures):
        strip.paste(picture, (position * width, 0))
    return strip


def _as_picture(value: Any) -> Image.Image | None:
    if isinstance(value, np.ndarray) and value.ndim == 3 and value.shape[-1] == 3:
        return Image.fromarray((np.nan_to_num(value).clip(0, 1) * 255).round().astype(np.uint8))
    return value if isinstance(value, Image.Image) else None
