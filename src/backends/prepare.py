"""Changes made to a model before it is compiled. Each returns how much it changed."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from .. import Target, Unsupported
from ..toolkit.models import (
    forward_hooks,
    in_mode_of,
    is_adapter,
    is_merged_adapter,
    is_replaced,
    merged,
    weights_in,
    without_adapter,
)

_FUSED_FROM = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def require_fusable(targets: Sequence[Target]) -> None:
    fusable = [target for target in targets if hasattr(target.module, "fuse_qkv_projections")]
    if not fusable:
        raise Unsupported("fuse_qkv: none of the targets can fuse its QKV projections")
    for path, layer in (each for target in fusable for each in target.module.named_modules()):
        if hasattr(layer, "fuse_projections"):
            _require_plain(path, layer, {name for each in _FUSED_FROM.values() for name in each})


def fuse_qkv(target: Target) -> int:
    module: Any = target.module
    if hasattr(module, "fuse_qkv_projections"):
        module.fuse_qkv_projections()
    fused = {k: v for k, v in module.named_modules() if getattr(v, "fused_projections", False)}

    def share_weights() -> None:
        for path, attention in fused.items():
            for name, sources in _FUSED_FROM.items():
                if getattr(attention, name, None) is not None:
                    _require_plain(path, attention, sources)
                    _share(getattr(attention, name), [getattr(attention, k) for k in sources])

    share_weights()
    target.on_change.append(share_weights)
    return len(fused)


def _require_plain(path: str, attention: nn.Module, names: Collection[str]) -> None:
    for name, layer in attention.named_children():
        layer = without_adapter(layer) if is_merged_adapter(layer) else layer
        is_changed = any(forward_hooks(layer)) or is_replaced(layer, "forward")
        if name in names and (type(layer) is not nn.Linear or is_changed):
            what = "LoRA or other adapter" if is_adapter(layer) else "hook or replaced layer"
            raise Unsupported(f"fuse_qkv would run past the {what} at {path}.{name}")


def _share(fused: nn.Module, sources: Sequence[nn.Module]) -> None:
    """The original weights become views of the fused one, so that writing to them takes effect.

    The fused one becomes a buffer that no checkpoint holds, so that the model's own still load.
    """
    for name in ("weight", "bias"):
        parts = [getattr(without_adapter(source), name) for source in sources]
        if any(part is None for part in parts):
            if getattr(fused, name) is not None or any(part is not None for part in parts):
                raise Unsupported("fuse_qkv needs a bias in all of Q, K and V, or in none")
            continue
        whole, sizes = getattr(fused, name), [len(part) for part in parts]
        if [p.data_ptr() for p in parts] == [rows.data_ptr() for rows in whole.split(sizes)]:
            continue
        whole = merged(parts)
        delattr(fused, name)
        fused.register_buffer(name, whole, persistent=False)


def to_channels_last(module: nn.Module) -> int:
    """Tensor by tensor, because `Module.to` fails on a model with both 2-D and 3-D convolutions."""
    tensors = [t for t in weights_in(module) if t.dim() in _CHANNELS_LAST]
    for tensor in tensors:
        with in_mode_of(tensor):
            tensor.data = tensor.data.to(memory_format=_CHANNELS_LAST[tensor.dim()])
    return len(tensors)
