"""Wan's decoder and Qwen-Image's. diffusers still feeds them one latent frame at a time.

Videos are `[batch, channels, frames, height, width]`, with the channels last in memory.
"""

from itertools import count, zip_longest
from typing import Any

from diffusers.models.autoencoders.autoencoder_kl_qwenimage import QwenImageDecoder3d
from diffusers.models.autoencoders.autoencoder_kl_wan import WanDecoder3d
from torch import Tensor
from torch.nn import functional

from ....kernels.causal_conv import PAST_FRAMES, CausalConv, empty_video, to_frames, to_video
from ....kernels.channel_norm import channel_norm_silu
from ....toolkit.fused import Family, Kernels
from ....toolkit.models import without_adapter
from ...prepare import to_channels_last
from .image_vae import attended, upsample

Video = Tensor | CausalConv


class Decoder:
    def __init__(self, decoder: Any, _: Kernels) -> None:
        to_channels_last(decoder)
        self._decoder = decoder

    def __call__(
        self, x: Tensor, feat_cache: list[Any], feat_idx: object = None, first_chunk: bool = False
    ) -> Tensor:
        """The list is the caller's, but what it holds between calls is ours."""
        decoder, chunk = self._decoder, _Chunk(feat_cache)
        video: Video = chunk.convolve(decoder.conv_in, x)[0]
        for resnet, attention in zip_longest(
            decoder.mid_block.resnets, decoder.mid_block.attentions
        ):
            video = chunk.resnet(resnet, video)
            video = video if attention is None else attended(attention, _total(video))
        for block in decoder.up_blocks:
            if shortcut := getattr(block, "avg_shortcut", None):
                before = video = _total(video)
            for resnet in block.resnets:
                video = chunk.resnet(resnet, video)
            for upsampler in getattr(block, "upsamplers", None) or [
                getattr(block, "upsampler", None)
            ]:
                video = video if upsampler is None else chunk.upsample(upsampler, _total(video))
            if shortcut:
                video = _total(video).add_(shortcut(before.contiguous(), first_chunk=first_chunk))
        return chunk.convolve(decoder.conv_out, video, decoder.norm_out)[0].total().contiguous()


class _Chunk:
    """The frames of one call. Each causal convolution has a slot for its latest inputs."""

    def __init__(self, slots: list[Any]) -> None:
        self._slots, self._turns = slots, count()
        self._is_first = slots[0] is None

    def resnet(self, block: Any, video: Video) -> CausalConv:
        hidden, x = self.convolve(block.conv1, video, block.norm1, needs_total=True)
        conv, _ = self.convolve(block.conv2, hidden, block.norm2)
        assert x is not None
        if block.in_dim == block.out_dim:
            return conv._replace(residual=x)
        shortcut: Any = without_adapter(block.conv_shortcut)
        residual = functional.conv3d(x, shortcut.weight)
        return conv._replace(bias=conv.bias + shortcut.bias, residual=residual)

    def upsample(self, layer: Any, x: Tensor) -> Tensor:
        batch, channels, _, height, width = x.shape
        if layer.mode == "upsample3d" and self._is_first:  # the first frame is not doubled
            next(self._turns)
        elif layer.mode == "upsample3d":
            doubled = self.convolve(layer.time_conv, x)[0].total()
            pairs = to_frames(doubled).unflatten(1, (2, channels))
            by_pixel = pairs.permute(0, 1, 3, 4, 2).reshape(batch, -1, height, width, channels)
            x = by_pixel.permute(0, 4, 1, 2, 3)
        return to_video(upsample(layer.resample[1], to_frames(x)), batch)

    def convolve(
        self, layer: Any, video: Video, norm: Any = None, needs_total: bool = False
    ) -> tuple[CausalConv, Tensor | None]:
        """Of `silu(norm(video))`, or of `video`. Also that as a tensor, if it is needed."""
        own: Any = without_adapter(layer)
        turn, like = next(self._turns), video if isinstance(video, Tensor) else video.own_frames
        past, frames = self._slots[turn], like.shape[2]
        room = 0 if past is None and frames == 1 else PAST_FRAMES
        conv = CausalConv(
            empty_video(like, own.in_channels, room + frames), past, own.weight, own.bias
        )
        x, total = conv.own_frames, video if isinstance(video, Tensor) else None
        if norm is None:
            x.copy_(_total(video))
        elif isinstance(video, Tensor):
            channel_norm_silu(video, norm.gamma.flatten(), None, x)
        else:
            total = video.activate(norm.gamma.flatten(), x, needs_total)
        if past is not None and frames == 1:
            conv.x[:, :, 1].copy_(past[:, :, -1])
        self._slots[turn] = conv.x[:, :, -PAST_FRAMES:].clone() if room else x
        return conv, total


def _total(video: Video) -> Tensor:
    return video if isinstance(video, Tensor) else video.total()


FAMILY = Family(
    blocks={WanDecoder3d: Decoder, QwenImageDecoder3d: Decoder}, method="decode", cuda_graphs=False
)
