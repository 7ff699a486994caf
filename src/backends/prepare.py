"""Changes made to a model before it is compiled. Each returns how much it changed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .. import Target, Unsupported
from ..core.models.tensors import weights_in

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def require_fusable(targets: Sequence[Target]) -> None:
    if not any(hasattr(target.module, "fuse_qkv_projections") for target in targets):
        raise Unsupported("fuse_qkv: none of the targets can fuse its QKV projections")


def fuse_qkv(module: Any) -> int:
    if hasattr(module, "fuse_qkv_projections"):
        module.fuse_qkv_projections()
    return sum(bool(getattr(layer, "fused_projections", False)) for layer in module.modules())


def to_channels_last(module: nn.Module) -> int:
    """Tensor by tensor, because `Module.to` fails on a model with both 2-D and 3-D convolutions."""
    tensors = [t for t in weights_in(module) if t.dim() in _CHANNELS_LAST]
    for tensor in tensors:
        tensor.data = tensor.data.to(memory_format=_CHANNELS_LAST[tensor.dim()])
    return len(tensors)
