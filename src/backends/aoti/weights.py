"""A module's live weights, which packages take as inputs and so never copy."""

import hashlib
from typing import Any

import torch
from torch import nn

from ... import Unsupported
from ...core.torch_private import own_tensors


class LiveWeights:
    """Looks the tensors up on every call, so that loading other weights just works."""

    def __init__(self, module: nn.Module) -> None:
        self.names: list[str] = []
        self._slots: list[tuple[dict[str, Any], str]] = []
        for prefix, layer in module.named_modules():
            for table in own_tensors(layer):
                for key in (key for key, tensor in table.items() if tensor is not None):
                    self.names.append(f"{prefix}.{key}".removeprefix("."))
                    self._slots.append((table, key))
        self._addresses: list[int] = []
        self.layouts = [_layout(table[key]) for table, key in self._slots]

    def current(self) -> list[torch.Tensor]:
        tensors = [table[key] for table, key in self._slots]
        # A new dtype, device or memory format means new memory, and addresses are quick to compare.
        addresses = [tensor.data_ptr() for tensor in tensors]
        if addresses != self._addresses:
            for name, tensor, layout in zip(self.names, tensors, self.layouts, strict=True):
                if _layout(tensor) != layout:
                    raise Unsupported(
                        f"the AOTInductor package was built for {name} as {layout}, "
                        f"and it is now {_layout(tensor)}; compile again"
                    )
            self._addresses = addresses
        return tensors


def attributes_of(module: nn.Module) -> list[tuple[str, str]]:
    """All beside the weights that export could bake in: classes, and plain attributes."""
    return [
        (f"{prefix}.{name}", _stable_repr(value))
        for prefix, layer in module.named_modules()
        for name, value in {"class": type(layer), **vars(layer)}.items()
        if name not in _MODULE_ATTRIBUTES
    ]


# Entries of a diffusers configuration that vary between processes and compute nothing.
_BOOKKEEPING = ("_use_default_values", "_name_or_path", "_diffusers_version")
_MODULE_ATTRIBUTES = {*vars(nn.Module()), "forward"} - {"training"}


def _layout(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)} on {tensor.device} with strides {tensor.stride()}"


def _stable_repr(value: Any, depth: int = 3) -> str:
    """Like `repr`, but with the whole of a tensor and without memory addresses."""
    if isinstance(value, torch.Tensor):
        return hashlib.sha256(repr(value.tolist()).encode()).hexdigest()
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if depth and isinstance(value, dict):
        return _stable_repr(
            [item for item in sorted(value.items(), key=repr) if item[0] not in _BOOKKEEPING], depth
        )
    if isinstance(value, set | frozenset):
        return str(sorted(map(repr, value)))
    if depth and isinstance(value, list | tuple):
        return str([_stable_repr(item, depth - 1) for item in value])
    if depth and repr(value) == object.__repr__(value) and hasattr(value, "__dict__"):
        return _stable_repr(type(value)) + _stable_repr(vars(value), depth)
    return repr(value)
