"""AutoencoderKL's decoder. diffusers' own code still drives it, so tiling and slicing work."""

from functools import partial
from typing import Any

from diffusers.models.resnet import ResnetBlock2D
from torch import nn

from ..prepare import to_channels_last
from .kernels import group_norm_silu


def fuse_decoder(decoder: Any) -> int:
    """Returns the number of norms that it fused."""
    to_channels_last(decoder)
    norms = [decoder.conv_norm_out]
    decoder.conv_act = nn.Identity()
    for block in decoder.modules():
        if isinstance(block, ResnetBlock2D):
            norms += [block.norm1, block.norm2]
            block.nonlinearity = nn.Identity()
    for norm in norms:
        norm.forward = partial(group_norm_silu, norm=norm)
    return len(norms)
