"""Make pictures and frames on the GPU, with the very pixels that diffusers makes on the host."""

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
        return _on_host(values, torch.float32)
    pixels = _on_host(values, torch.uint8)
    return [Image.fromarray(each[..., 0] if each.shape[2] == 1 else each) for each in pixels]


def _postprocess_video(
    processor: Any, video: Any, output_type: str = "np", *args: Any, **kwargs: Any
) -> Any:
    """diffusers would copy the arrays of all samples once more, to stack them."""
    own = partial(type(processor).postprocess_video, processor, video)
    if not (output_type == "np" and _has_dimensions(video, 5) and _is_stock(processor)):
        return own(output_type, *args, **kwargs)
    frames = own("pt", *args, **kwargs)
    values = _on_host(frames.flatten(0, 1).permute(0, 2, 3, 1), torch.float32)
    return values.reshape(*frames.shape[:2], *values.shape[1:])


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
