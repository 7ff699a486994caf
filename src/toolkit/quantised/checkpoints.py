"""Linear layers that were loaded from a quantised checkpoint."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .weight import QuantisedWeight

_OWN_ATTRIBUTES = ("weight_scale", "compute_dtype", "device", "extra_repr")


class _Format(NamedTuple):
    name: str
    dequantise: Callable[[Any, torch.device], Tensor] | None = None
    """None if we cannot convert it."""


def format_of(layer: nn.Module) -> str | None:
    """None for a layer that is not quantised, or that we quantised."""
    found = _format_of(layer)
    return found.name if found else None


def is_convertible(layer: nn.Module) -> bool:
    found = _format_of(layer)
    return bool(found and found.dequantise)


def compute_dtype(layer: Any) -> torch.dtype:
    dtype: torch.dtype = vars(layer).get("compute_dtype") or layer.weight.dtype
    return dtype


def plain_weight(layer: Any, device: torch.device) -> Tensor:
    """In the dtype that the layer computes in. The arithmetic is done on `device`."""
    if (found := _format_of(layer)) and found.dequantise:
        return found.dequantise(layer, device).to(compute_dtype(layer))
    weight: Tensor = layer.weight.detach().to(device)
    return weight


def strip_(layer: Any) -> None:
    """Leaves an `nn.Linear` that needs a new weight."""
    if is_convertible(layer):
        if layer.bias is not None:
            layer.bias = nn.Parameter(_plain(layer.bias).to(compute_dtype(layer)), False)
        for name in _OWN_ATTRIBUTES:
            if name in vars(layer) or name in layer._buffers:
                delattr(layer, name)
        layer.__class__ = nn.Linear


def dequantise_(layer: Any, device: torch.device) -> None:
    if is_convertible(layer):
        weight = plain_weight(layer, device).to(layer.weight.device)
        strip_(layer)
        layer.weight = nn.Parameter(weight, requires_grad=False)


def _format_of(layer: Any) -> _Format | None:
    kind, weight = type(layer), layer._parameters.get("weight")
    if kind.__name__ in _BY_CLASS:
        return _BY_CLASS[kind.__name__]
    is_plain = kind is nn.Linear and type(weight) is nn.Parameter  # also under layerwise casting
    if weight is None or is_plain or isinstance(weight, QuantisedWeight):
        return None
    if type(weight).__module__.startswith("torchao."):
        is_all_there = getattr(weight, "act_pre_scale", None) is None
        has_method = type(weight).dequantize is not Tensor.dequantize
        can_convert = kind is nn.Linear and is_all_there and has_method
        name = f"torchao's {type(weight).__name__}"
        return _Format(name, _from_torchao if can_convert else None)
    if weight.element_size() == 1 or "quant" in f"{kind.__module__}{type(weight).__module__}":
        return _Format(f"{kind.__name__} in {weight.dtype}")
    return None


def _plain(parameter: Tensor) -> Tensor:
    from diffusers.quantizers.gguf.utils import dequantize_gguf_tensor

    plain: Tensor = dequantize_gguf_tensor(parameter)
    return plain.detach()


def _from_gguf(layer: Any, device: torch.device) -> Tensor:
    return _plain(layer.weight.to(device))


def _from_fp8(layer: Any, device: torch.device) -> Tensor:
    weight: Tensor = layer.weight.to(device).float() * layer.weight_scale.to(device)[:, None]
    return weight


def _from_torchao(layer: Any, device: torch.device) -> Tensor:
    weight: Tensor = layer.weight.to(device).dequantize()
    return weight


_BY_CLASS = {"GGUFLinear": _Format("GGUF", _from_gguf), "BFLFP8RLinear": _Format("fp8", _from_fp8)}
