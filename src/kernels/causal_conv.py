"""A causal convolution over time, with the bias, residual, norm and SiLU that follow it.

It is one launch of the Hopper kernel where that is faster, and otherwise cuDNN's convolution and
kernels of their own. Videos are `[batch, channels, frames, height, width]`, with the channels last
in memory.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import hopper
from .channel_norm import channel_norm_silu
from .image_sum import with_bias
from .tiles import packed, require_shape

PAST_FRAMES = 2
HOPPER_OUTPUTS = (3, 96, 192)
"""cuDNN is slow for the first two. With more, its own speed outweighs the separate passes."""
_INPUT_STEP = 32


def empty_video(like: Tensor, channels: int, frames: int) -> Tensor:
    return like.new_empty(len(like), frames, *like.shape[3:], channels).movedim(-1, 1)


def to_frames(video: Tensor) -> Tensor:
    return video.transpose(1, 2).flatten(0, 1)


def to_video(frames: Tensor, batch: int) -> Tensor:
    return torch.unflatten(frames, 0, (batch, -1)).transpose(1, 2)


class CausalConv(NamedTuple):
    """Its operands. It is computed once the norm that follows it is known."""

    x: Tensor
    """A video's first frame, or later ones with room before them for `PAST_FRAMES`."""
    past: Tensor | None
    """The frames before those, as far as the video has them."""
    weight: Tensor
    bias: Tensor
    residual: Tensor | None = None

    @property
    def own_frames(self) -> Tensor:
        return self.x[:, :, PAST_FRAMES:] if self.x.shape[2] > 1 else self.x

    def total(self) -> Tensor:
        """With the bias and the residual."""
        if self._is_on_hopper():
            self._on_hopper(total := self._empty(), None, None)
            return total
        return self._with_sums(self._by_library())

    def activate(self, gain: Tensor, out: Tensor, needs_total: bool) -> Tensor | None:
        """Writes `silu(norm(total) * gain)`. `out` may be some of the frames of a longer video."""
        if self._is_on_hopper():
            total = self._empty() if needs_total else None
            self._on_hopper(total, gain, out)
        elif needs_total or self.residual is not None:
            channel_norm_silu(total := self.total(), gain, None, out)
        else:
            channel_norm_silu(self._by_library(), gain, self.bias, out)
        return total if needs_total else None

    def _empty(self) -> Tensor:
        return empty_video(self.x, len(self.weight), self.own_frames.shape[2])

    def _is_on_hopper(self) -> bool:
        x, (outputs, inputs, *taps) = self.x, self.weight.shape
        is_known = outputs in HOPPER_OUTPUTS and inputs % _INPUT_STEP == 0 and taps == [3, 3, 3]
        is_alike = all(each is None or each.dtype == x.dtype for each in self)
        is_cast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") != x.dtype
        is_taken = is_known and is_alike and not is_cast and x.numel() > 0
        return is_taken and not conv_obstacle(x.device, x.dtype, outputs)

    def _on_hopper(self, total: Tensor | None, gain: Tensor | None, out: Tensor | None) -> None:
        from .hopper.causal_conv import convolve

        x, outputs = self.own_frames, len(self.weight)
        require_shape("the weight", self.weight, outputs, x.shape[1], 3, 3, 3)
        for vector in (self.bias, gain):
            require_shape("a bias or gain", vector, outputs)
        for video in (self.residual, out):
            require_shape("a residual or output", video, len(x), outputs, *x.shape[2:])
        if out is not None and not out[0].movedim(0, -1).is_contiguous():
            raise ValueError("the output must be channels-last")
        others = (self.past, self.residual, total, out)
        past, residual, *outs = (each if each is None else each.movedim(1, -1) for each in others)
        convolve(
            x.movedim(1, -1),
            past,
            self.weight.movedim(1, -1),
            self.bias,
            gain,
            (packed(residual), *outs),
        )

    def _by_library(self) -> Tensor:
        x, past, padding = self.x, self.past, self.weight.shape[3] // 2
        if x.shape[2] == 1:  # the taps that would read zeros are left out
            last_taps = self.weight[:, :, -1].contiguous(memory_format=torch.channels_last)
            return to_video(functional.conv2d(to_frames(x), last_taps, padding=padding), len(x))
        missing = PAST_FRAMES - (0 if past is None else past.shape[2])
        x[:, :, :missing].zero_()
        if past is not None:
            x[:, :, missing:PAST_FRAMES].copy_(past)
        return functional.conv3d(x, self.weight, padding=(0, padding, padding))

    def _with_sums(self, y: Tensor) -> Tensor:
        if y.shape[1] % 16 and self.residual is None:  # as the colours are
            return y.contiguous() + self.bias[:, None, None, None]
        residual = None if self.residual is None else to_frames(self.residual)
        return to_video(with_bias(to_frames(y), self.bias, residual), len(y))


@functools.cache
def conv_obstacle(device: torch.device, dtype: torch.dtype, outputs: int, /) -> str | None:
    """The kernel must agree with float64 on this card, with this Triton."""

    def check() -> tuple[float, float]:
        generator = torch.Generator(device).manual_seed(0)
        draw = functools.partial(torch.randn, device=device, generator=generator, dtype=dtype)
        x = draw(2, 6, 75, 70, 64).movedim(-1, 1)  # more tiles than programs
        weight, (bias, gain) = draw(outputs, 64, 3, 3, 3) / 32, draw(2, outputs)
        conv = CausalConv(x, x[:, :, :2], weight, bias, residual := draw(2, outputs, 4, 75, 70))
        conv._on_hopper(total := conv._empty(), gain, activated := conv._empty())
        exact = functional.conv3d(x.double(), weight.double(), bias.double(), padding=(0, 1, 1))
        exact += residual
        normed = functional.normalize(exact) * outputs**0.5 * gain[:, None, None, None]
        pairs = ((total, exact), (activated, functional.silu(normed)))
        return math.hypot(*(hopper.relative_error(*pair) for pair in pairs)), 0.01

    return hopper.obstacle(device, check) if dtype.itemsize == 2 else f"takes no {dtype}"
