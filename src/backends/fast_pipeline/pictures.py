"""Make pictures and frames on the GPU, with the very pixels that diffusers makes on the host."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from diffusers.image_processor import VaeImageProcessor
from diffusers.video_processor import VideoProcessor
from PIL import Image
from torch import Tensor

_STEPS = ("postprocess", "pt_to_numpy", "numpy_to_pil")
_PIECE_VALUES = 2**24
"""Pinned memory is never given back to the system, so a video passes through it in pieces."""


def convert_on_device(pipeline: Any) -> list[str]:
    """Returns the names of the processors that it has changed."""
    processors = {k: v for k, v in vars(pipeline).items() if isinstance(v, VaeImageProcessor)}
    changed = [name for name, each in processors.items() if _is_stock(each, VaeImageProcessor)]
    for processor in (processors[name] for name in changed):
        if _is_stock(processor, VideoProcessor):
            processor.postprocess_video = _for_videos(processor.postprocess_video)
        processor.postprocess = _for_pictures(processor.postprocess)
    return changed


def _is_stock(processor: Any, kind: type) -> bool:
    names = (*_STEPS, "postprocess_video") if kind is VideoProcessor else _STEPS
    is_inherited = all(
        getattr(type(processor), name, None) is getattr(kind, name) for name in names
    )
    return is_inherited and not vars(processor).keys() & set(names)


def _for_pictures(own: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(own, updated=())
    def postprocess(image: Any, output_type: str = "pil", *args: Any, **kwargs: Any) -> Any:
        if output_type not in ("np", "pil") or not _has_dimensions(image, 4):
            return own(image, output_type, *args, **kwargs)
        values = own(image, "pt", *args, **kwargs).permute(0, 2, 3, 1)
        if output_type == "np":
            return _on_host(values, torch.float32)
        pixels = _on_host(values, torch.uint8)
        return [Image.fromarray(each[..., 0] if each.shape[2] == 1 else each) for each in pixels]

    return postprocess


def _for_videos(own: Callable[..., Any]) -> Callable[..., Any]:
    """diffusers would copy the arrays of all samples once more, to stack them."""

    @functools.wraps(own, updated=())
    def postprocess_video(video: Any, output_type: str = "np", *args: Any, **kwargs: Any) -> Any:
        if output_type != "np" or not _has_dimensions(video, 5):
            return own(video, output_type, *args, **kwargs)
        frames = own(video, "pt", *args, **kwargs)
        values = _on_host(frames.flatten(0, 1).permute(0, 2, 3, 1), torch.float32)
        return values.reshape(*frames.shape[:2], *values.shape[1:])

    return postprocess_video


def _has_dimensions(value: Any, count: int) -> bool:
    return isinstance(value, Tensor) and value.dim() == count and value.numel() > 0


def _on_host(frames: Tensor, dtype: torch.dtype) -> np.ndarray[Any, Any]:
    """From values between 0 and 1, in an array of its own."""
    array = np.empty(frames.shape, str(dtype).removeprefix("torch."))
    count = max(1, _PIECE_VALUES // frames[0].numel())
    for piece, place in zip(frames.split(count), torch.from_numpy(array).split(count), strict=True):
        piece = piece.to(torch.float32, memory_format=torch.contiguous_format)
        piece = (piece * 255).round_().to(dtype) if dtype == torch.uint8 else piece
        place.copy_(
            torch.empty_like(place, pin_memory=True).copy_(piece) if piece.is_cuda else piece
        )
    return array
