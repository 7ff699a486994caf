"""Whether a model is as diffusers builds it. Fused code would run past anything added to it."""

from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import nn

from ...toolkit.models import (
    attention_backend_of_process,
    forward_hooks,
    is_adapter,
    is_merged_adapter,
    is_replaced,
    without_adapter,
)
from .patches import Classes, own_methods

HOOKED = "hooks, such as offloading and caching install"
# These change no output in inference. Fused projections show as added layers.
_HARMLESS = ("training", "gradient_checkpointing", "fused_projections")


class Stock:
    """The layers, settings and attention processors that a model's configuration gives it."""

    def __init__(self, model: nn.Module) -> None:
        layers = self._layers = dict(layers_in(model))
        self._settings = {path: _settings_of(layer) for path, layer in layers.items()}
        self._classes = Classes(model, list(layers.values()))

    @classmethod
    def for_model(cls, model: Any) -> Self:
        with torch.device("meta"):
            return cls(type(model).from_config(model.config))

    def departure(self, layers: dict[str, nn.Module]) -> str | None:
        """The first thing among a model's layers that is not stock."""
        if patch := self._classes.patch():
            return patch
        for path, layer in layers.items():
            difference = _difference(layer, self._layers.get(path))
            if difference := difference or _changed_setting(layer, self._settings[path]):
                return f"{difference} (at {path})"
        missing = (path for path in self._layers if path not in layers)
        return next((f"a missing layer (at {path})" for path in missing), None)

    def other_weight(self, layers: dict[str, nn.Module]) -> str | None:
        """A weight that was added to or taken from layers that are otherwise stock."""
        for path, layer in layers.items():
            own, stock = _weight_names(layer), _weight_names(self._layers[path])
            if name := min(own ^ stock, default=None):
                return f"{'an added' if name in own else 'a missing'} {name} (at {path})"
        return None


def layers_in(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """All below `module`, looking through adapters that are fused into their weights."""
    for name, child in module.named_children():
        layer = without_adapter(child) if is_merged_adapter(child) else child
        yield prefix + name, layer
        yield from layers_in(layer, f"{prefix}{name}.")


def _weight_names(layer: nn.Module) -> set[str]:
    return {name for name, _ in layer.named_parameters(recurse=False)}


def _settings_of(layer: nn.Module) -> dict[str, object]:
    """People change them on a built model, as with circular padding for images that tile."""
    return {
        key: value
        for key, value in vars(layer).items()
        if isinstance(value, int | float | str | tuple) and key[0] != "_" and key not in _HARMLESS
    }


def _changed_setting(layer: nn.Module, settings: dict[str, object]) -> str | None:
    for key, stock_value in settings.items():
        if (value := getattr(layer, key, None)) != stock_value:
            return f"{key} = {value!r}"
    return None


def _difference(layer: Any, stock: Any) -> str | None:
    if is_adapter(layer):
        return "a LoRA that is not fused into the weights"
    if stock is None:
        return f"an added {type(layer).__name__} layer"
    if type(layer) is not type(stock):
        return f"{type(layer).__name__} in place of {type(stock).__name__}"
    if is_replaced(layer, "forward") or any(forward_hooks(layer)):
        return HOOKED
    for method in own_methods(layer.__class__).intersection(vars(layer)):
        if is_replaced(layer, method):
            return f"a replaced method {method}"
    if "processor" in vars(stock):
        return _processor_difference(layer.processor, stock.processor)
    return None


def _processor_difference(processor: Any, stock: Any) -> str | None:
    if type(processor) is not type(stock):
        return f"the attention processor {type(processor).__name__}"
    # None leaves the choice to the process. HunyuanDiT's processor has no choice.
    backend = getattr(processor, "_attention_backend", "native")
    if (backend := backend or attention_backend_of_process()) != "native":
        return f"the attention backend {getattr(backend, 'value', backend)}"
    if getattr(processor, "_parallel_config", None) is not None:
        return "attention that is split among GPUs"
    return None
