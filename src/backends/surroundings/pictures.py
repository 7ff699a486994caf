"""Make pictures and frames on the GPU, with the very pixels that diffusers makes on the host."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from diffusers.image_processor import VaeImageProcessor
from diffusers.video_processor import VideoProcessor
from PIL import Image
from torch import Tensor

from ...toolkit.models import is_observer

_STEPS = ("postprocess", "postprocess_video", "pt_to_numpy", "numpy_to_pil")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_PIECE_VALUES = 2**24
"""Pinned memory is never given back to the system, so a video passes through it in pieces."""


def convert_on_device(pipeline: Any) -> list[str]:
    """Returns the names of the processors that it has changed."""
    processors = {k: v for k, v in vars(pipeline).items() if isinstance(v, VaeImageProcessor)}
    changed = [name for name, each in processors.items() if _is_stock(each)]
    for processor in (processors[name] for name in changed):
        # Partials, which a copy or a pickle of the processor binds to itself.
        vars(processor).setdefault("postprocess", partial(_postprocess, processor))
        if isinstance(processor, VideoProcessor):
            vars(processor).setdefault("postprocess_video", partial(_postprocess_video, processor))
    return changed


def _is_stock(processor: Any) -> bool:
    """Whether only diffusers' own conversions would run."""

    def is_stock(name: str) -> bool:
        method = getattr(processor, name)
        while is_observer(method):
            method = method.__wrapped__
        if getattr(method, "func", None) in (_postprocess, _postprocess_video):
            method = getattr(type(processor), name)
        owner = getattr(method, "__qualname__", "").partition(".")[0]
        is_wrapped = hasattr(method, "__wrapped__")
        return owner in ("VaeImageProcessor", "VideoProcessor") and not is_wrapped

    return all(is_stock(name) for name in _STEPS if hasattr(processor, name))


def _postprocess(
    processor: Any, image: Any, output_type: str = "pil", *args: Any, **kwargs: Any
) -> Any:
    own = partial(type(processor).postprocess, processor, image)
    if not (output_type in ("np", "pil") and _has_dimensions(image, 4) and _is_stock(processor)):
        return own(output_type, *args, **kwargs)
    values = own("pt", *args, **kwargs).permute(0, 2, 3, 1)
    if output_type == "np":
        return _array_of(values)
    return _pictures_of(values) if values.shape[3] in _MODES else own("pil", *args, **kwargs)


def _postprocess_video(
    processor: Any, video: Any, output_type: str = "np", *args: Any, **kwargs: Any
) -> Any:
    """diffusers would copy the arrays of all samples once more, to stack them."""
    own = partial(type(processor).postprocess_video, processor, video)
    if not (output_type == "np" and _has_dimensions(video, 5) and _is_stock(processor)):
        return own(output_type, *args, **kwargs)
    frames = own("pt", *args, **kwargs)
    values = _array_of(frames.flatten(0, 1).permute(0, 2, 3, 1))
    return values.reshape(*frames.shape[:2], *values.shape[1:])


def _has_dimensions(value: Any, count: int) -> bool:
    return isinstance(value, Tensor) and value.dim() == count and value.numel() > 0


def _array_of(frames: Tensor) -> np.ndarray[Any, Any]:
    """It is filled first, so that its pages are mapped while the GPU is still decoding."""
    array = np.empty(frames.shape, np.float32)
    places = torch.from_numpy(array).zero_()
    for place, frame in zip(places, _on_host(frames, torch.float32), strict=True):
        place.copy_(frame)
    return array


def _pictures_of(frames: Tensor) -> list[Image.Image]:
    count, height, width, channels = frames.shape
    pictures = [Image.new(_MODES[channels], (width, height)) for _ in range(count)]  # likewise
    for picture, frame in zip(pictures, _on_host(frames, torch.uint8), strict=True):
        picture.frombytes(frame.numpy())
    return pictures


def _on_host(frames: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """From values between 0 and 1."""
    for piece in frames.split(max(1, _PIECE_VALUES // frames[0].numel())):
        piece = piece.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
        piece = (piece * 255).round_().to(dtype) if dtype == torch.uint8 else piece
        if piece.is_cuda:
            piece = torch.empty(piece.shape, dtype=dtype, pin_memory=True).copy_(piece)
        yield from piece
