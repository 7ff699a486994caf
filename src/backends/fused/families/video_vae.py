"""Wan's decoder and Qwen-Image's. diffusers still feeds them one latent frame at a time.

Videos are `[batch, channels, frames, height, width]`, with the channels last in memory.
"""

from itertools import count, zip_longest
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_qwenimage import QwenImageDecoder3d
from diffusers.models.autoencoders.autoencoder_kl_wan import WanDecoder3d
from torch import Tensor
from torch.nn import functional

from ....kernels.channel_norm import channel_norm_silu
from ....kernels.image_sum import with_bias
from ....toolkit.fused import Family, Kernels
from ....toolkit.models import without_adapter
from ...prepare import to_channels_last
from .image_vae import attended, upsample

_PAST_FRAMES = 2
"""That a causal convolution reads."""


class Decoder:
    def __init__(self, decoder: Any, _: Kernels) -> None:
        to_channels_last(decoder)
        self._decoder = decoder

    def __call__(
        self, x: Tensor, feat_cache: list[Any], feat_idx: object = None, first_chunk: bool = False
    ) -> Tensor:
        """The list is the caller's, but what it holds between calls is ours."""
        decoder, chunk = self._decoder, _Chunk(feat_cache)
        x = _biased(*chunk.convolve(decoder.conv_in, x))
        for resnet, attention in zip_longest(
            decoder.mid_block.resnets, decoder.mid_block.attentions
        ):
            x = chunk.resnet(resnet, x)
            x = x if attention is None else attended(attention, x)
        for block in decoder.up_blocks:
            before = x
            for resnet in block.resnets:
                x = chunk.resnet(resnet, x)
            for upsampler in getattr(block, "upsamplers", None) or [
                getattr(block, "upsampler", None)
            ]:
                x = x if upsampler is None else chunk.upsample(upsampler, x)
            if shortcut := getattr(block, "avg_shortcut", None):
                x += shortcut(before.contiguous(), first_chunk=first_chunk)
        x, bias = chunk.convolve(decoder.conv_out, x, decoder.norm_out)
        return x.contiguous() + bias[:, None, None, None]


class _Chunk:
    """The frames of one call. Each causal convolution has a slot for its latest inputs."""

    def __init__(self, slots: list[Any]) -> None:
        self._slots, self._turns = slots, count()
        self._is_first = slots[0] is None

    def resnet(self, block: Any, x: Tensor) -> Tensor:
        hidden, bias = self.convolve(block.conv1, x, block.norm1)
        hidden, bias = self.convolve(block.conv2, hidden, block.norm2, bias)
        if block.in_dim != block.out_dim:
            shortcut: Any = without_adapter(block.conv_shortcut)
            x, bias = functional.conv3d(x, shortcut.weight), bias + shortcut.bias
        return _biased(hidden, bias, x)

    def upsample(self, layer: Any, x: Tensor) -> Tensor:
        batch, channels, _, height, width = x.shape
        if layer.mode == "upsample3d" and self._is_first:  # the first frame is not doubled
            next(self._turns)
        elif layer.mode == "upsample3d":
            pairs = _frames(_biased(*self.convolve(layer.time_conv, x))).unflatten(1, (2, channels))
            by_pixel = pairs.permute(0, 1, 3, 4, 2).reshape(batch, -1, height, width, channels)
            x = by_pixel.permute(0, 4, 1, 2, 3)
        return _video(upsample(layer.resample[1], _frames(x)), batch)

    def convolve(
        self, layer: Any, x: Tensor, norm: Any = None, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Of `silu(norm(x + bias))`, or of `x`. The layer's bias comes back to be added later."""
        conv: Any = without_adapter(layer)
        turn, (batch, channels, frames, height, width) = next(self._turns), x.shape
        past, padding = self._slots[turn], conv.kernel_size[1] // 2
        known = 0 if past is None else past.shape[2]
        # With no past, the taps that would read zeros are left out.
        start = 0 if known + frames == 1 else _PAST_FRAMES
        whole = x.new_empty(batch, start + frames, height, width, channels).permute(0, 4, 1, 2, 3)
        whole[:, :, : start - known].zero_()
        if past is not None:
            whole[:, :, start - known : start].copy_(past)
        if norm is None:
            whole[:, :, start:].copy_(x)
        else:
            channel_norm_silu(x, norm.gamma.flatten(), bias, whole[:, :, start:])
        self._slots[turn] = whole[:, :, -_PAST_FRAMES:].clone() if start else whole
        if start:
            return functional.conv3d(whole, conv.weight, padding=(0, padding, padding)), conv.bias
        last_taps = conv.weight[:, :, -1].contiguous(memory_format=torch.channels_last)
        return _video(
            functional.conv2d(_frames(whole), last_taps, padding=padding), batch
        ), conv.bias


def _frames(video: Tensor) -> Tensor:
    return video.transpose(1, 2).flatten(0, 1)


def _video(frames: Tensor, batch: int) -> Tensor:
    return torch.unflatten(frames, 0, (batch, -1)).transpose(1, 2)


def _biased(video: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
    frames = with_bias(_frames(video), bias, None if residual is None else _frames(residual))
    return _video(frames, len(video))


FAMILY = Family(
    blocks={WanDecoder3d: Decoder, QwenImageDecoder3d: Decoder}, method="decode", cuda_graphs=False
)
