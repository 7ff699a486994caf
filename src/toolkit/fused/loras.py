"""Read peft's LoRAs, which fused blocks add to their matmuls."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...core.errors import Unsupported
from ...kernels.low_rank import Lora, LoraTable
from ..models import (
    forward_hooks,
    in_mode_of,
    is_adapter,
    is_merged_adapter,
    is_replaced,
    without_adapter,
)

T = TypeVar("T")


def adapter_obstacle(layer: Any) -> str | None:
    """What a fused block would miss of an adapter, which adds only plain LoRAs."""
    from peft.tuners import lora

    if is_merged_adapter(layer):
        return None
    if type(layer).forward is not lora.Linear.forward or is_adapter(layer.base_layer):
        kind = type(layer)
        return f"the adapter {kind.__module__}.{kind.__name__}, unless it is fused into the weights"
    if layer.merged and layer.disable_adapters:
        return "a LoRA that is disabled but still fused into the weights; unfuse it"
    for name in _active(layer):
        if variant := getattr(layer, "lora_variant", {}).get(name):
            kind_of_lora = "DoRA" if layer.use_dora[name] else type(variant).__name__
            return f"a {kind_of_lora}, unless it is fused into the weights"
        if {type(layer.lora_A[name]), type(layer.lora_B[name])} != {nn.Linear}:
            return "a LoRA whose own layers were replaced"
    for part in layer.modules():
        if part is not layer.base_layer and (
            is_replaced(part, "forward") or any(forward_hooks(part))
        ):
            return "a hook on a LoRA"
    return None


def table_of(layers: Sequence[Any], first_output: int, factor: Tensor) -> LoraTable | None:
    """For a matmul of the layers side by side, from one of their outputs on."""
    loras, start = [], -first_output
    for layer in layers:
        loras += [each._replace(first_output=start) for each in _loras(layer, factor.device)]
        start += layer.out_features
    if len({matrix.dtype for each in loras for matrix in each[:3] if matrix is not None}) > 1:
        raise Unsupported("the LoRAs of one fused matmul must have one dtype; cast them")
    return LoraTable(loras, factor) if loras else None


@contextmanager
def scaled(adapters: Iterable[Any], scale: float) -> Iterator[None]:
    """As a model does for the `scale` of a call, but with no rounding left behind."""
    before = {each: each.scaling for each in adapters if hasattr(each, "scaling") and scale != 1}
    try:
        for layer, scaling in before.items():
            layer.scaling = {name: value * scale for name, value in scaling.items()}
        yield
    finally:
        for layer, scaling in before.items():
            layer.scaling = scaling


def beside_their_weights(
    model: nn.Module, method: Callable[..., T], *args: Any, **kwargs: Any
) -> T:
    """For `fuse_lora` and its like, where the weights may be on the host and the LoRAs not."""
    for layer in filter(is_adapter, model.modules()):
        base: Any = without_adapter(layer)
        for weight in set(layer.parameters()) - set(base.parameters()):
            _on(base.weight.device, weight)
    return method(*args, **kwargs)


def _loras(layer: Any, device: torch.device) -> Iterator[Lora]:
    if not is_adapter(layer):
        return
    for name in _active(layer):
        down, up = layer.lora_A[name], layer.lora_B[name]
        bias = None if up.bias is None else _on(device, up.bias)
        yield Lora(_on(device, down.weight), _on(device, up.weight), bias, layer.scaling[name])


def _active(layer: Any) -> list[str]:
    is_off = layer.disable_adapters or layer.merged
    return [] if is_off else [name for name in layer.active_adapters if name in layer.lora_A]


def _on(device: torch.device, weight: Tensor) -> Tensor:
    """peft puts it beside its layer's weight, which may be offloaded."""
    if weight.device != device or not weight.is_contiguous():
        with in_mode_of(weight):
            weight.data = weight.to(device).contiguous()
    return weight.detach()
