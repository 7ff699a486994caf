"""AutoencoderKL's two halves. diffusers' own code still calls them, so tiling and slicing work."""

from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from diffusers.models.autoencoders.vae import Decoder, Encoder
from torch import Tensor
from torch.nn import functional

from ....kernels.group_norm import group_norm_silu
from ....kernels.image_sum import with_bias
from ....kernels.wide_attention import wide_attention
from ....toolkit.attention import attention_of_this_thread, in_place_of_torchs, is_torchs_or_ours
from ....toolkit.fused import Family, Kernels
from ....toolkit.models import without_adapter
from ...prepare import to_channels_last

_WIDEST_USUAL_HEAD = 256
_FEWEST_KEYS = 2048
_KEY_ALIGNMENT = 16
"""With any other number, the rows of logits are unaligned, and need other kernels."""


def _fused(half: Any, _: Kernels) -> Callable[..., Tensor]:
    to_channels_last(half)
    return partial(decode if isinstance(half, Decoder) else encode, half)


def encode(encoder: Any, sample: Tensor) -> Tensor:
    x = with_bias(*_convolve(encoder.conv_in, sample))
    for block in encoder.down_blocks:
        for resnet in block.resnets:
            x = _resnet(resnet, x)
        for downsampler in block.downsamplers or ():
            x = with_bias(*_convolve(downsampler.conv, functional.pad(x, (0, 1, 0, 1))))
    x = group_norm_silu(_middle(encoder.mid_block, x), encoder.conv_norm_out)
    moments: Tensor = encoder.conv_out(x)
    return moments.contiguous()


def decode(decoder: Any, sample: Tensor) -> Tensor:
    x = _middle(decoder.mid_block, decoder.conv_in(sample))
    for block in decoder.up_blocks:
        for resnet in block.resnets:
            x = _resnet(resnet, x)
        for upsampler in block.upsamplers or ():
            x = upsample(upsampler.conv, x)
    image: Tensor = decoder.conv_out(group_norm_silu(x, decoder.conv_norm_out))
    return image


def _middle(block: Any, x: Tensor) -> Tensor:
    for resnet, attention in zip_longest(block.resnets, block.attentions):
        x = _resnet(resnet, x)
        x = x if attention is None else attended(attention, x)
    return x


def attended(attention: Any, x: Tensor) -> Tensor:
    """diffusers' own layer, with our attention in it unless the user has chosen another."""
    outer = attention_of_this_thread()

    def attend(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        is_plain = all(not torch.is_tensor(each) and not each for each in options.values())
        is_wide = query.shape[1] == 1 and query.shape[3] > _WIDEST_USUAL_HEAD
        is_long = key.shape[2] >= _FEWEST_KEYS and key.shape[2] % _KEY_ALIGNMENT == 0
        if is_plain and is_wide and is_long and query.itemsize == 2:
            return wide_attention(query, key, value)
        return outer(query, key, value, **options)

    with in_place_of_torchs(attend if is_torchs_or_ours(outer) else outer):
        output: Tensor = attention(x)
    return output


def _resnet(block: Any, x: Tensor) -> Tensor:
    hidden, bias = _convolve(block.conv1, group_norm_silu(x, block.norm1))
    hidden = group_norm_silu(hidden, block.norm2, bias)
    hidden, bias = _convolve(block.conv2, hidden)
    if block.conv_shortcut is not None:
        x, shortcut_bias = _convolve(block.conv_shortcut, x)
        bias = bias + shortcut_bias
    return with_bias(hidden, bias, residual=x)


def _convolve(layer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """The result without its bias, and the bias: torch would add it in a slow pass of its own."""
    conv: Any = without_adapter(layer)
    return functional.conv2d(x, conv.weight, None, conv.stride, conv.padding), conv.bias


def upsample(layer: Any, x: Tensor) -> Tensor:
    """Repeating each pixel 2x2 and convolving 3x3 is one transposed 4x4 convolution.

    That has 4/9 of the products, since taps that read the same pixel are summed first.
    """
    conv: Any = without_adapter(layer)
    taps = functional.pad(conv.weight.float(), (1, 1, 1, 1))
    summed = functional.avg_pool2d(taps, 2, stride=1, divisor_override=1)
    weight = summed.flip(2, 3).transpose(0, 1).to(conv.weight.dtype)
    return with_bias(functional.conv_transpose2d(x, weight, stride=2, padding=1), conv.bias)


def _obstacle(model: Any) -> str | None:
    if model.config.act_fn != "silu":
        return f"act_fn = {model.config.act_fn!r}"
    others = set(model.config.up_block_types) - {"UpDecoderBlock2D"}
    return f"the decoder block {min(others)}" if others else None


def _encoder_obstacle(encoder: Any) -> str | None:
    others = {type(each).__name__ for each in encoder.down_blocks} - {"DownEncoderBlock2D"}
    return f"the block {min(others)}" if others else None


FAMILY = Family(
    blocks={Decoder: _fused, Encoder: _fused},
    optional={Encoder: _encoder_obstacle},
    method="decode",
    cuda_graphs=False,
    obstacle=_obstacle,
)
