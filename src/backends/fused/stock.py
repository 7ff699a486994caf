"""Whether a model is as diffusers builds it. Fused code would run past anything added to it."""

from collections.abc import Iterator, Mapping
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
from .guards import is_sealed
from .patches import class_patch, own_methods, patch_of

HOOKED = "hooks that offload or cast weights, or that lie within a block"
# These change no output in inference. Fused projections show as added layers.
_HARMLESS = ("training", "gradient_checkpointing", "fused_projections")


class Stock:
    """The layers, settings and attention processors that a model's configuration gives it."""

    def __init__(self, model: nn.Module) -> None:
        layers = self._layers = dict(layers_in(model))
        self._settings = {path: _settings_of(layer) for path, layer in layers.items()}
        self._model_class = type(model)

    @classmethod
    def for_model(cls, model: Any) -> Self:
        with torch.device("meta"):
            return cls(type(model).from_config(model.config))

    def departure(self, layers: Mapping[str, nn.Module]) -> str | None:
        """The first thing among some of a model's layers that is not stock."""
        for path, layer in layers.items():
            difference = _difference(layer, self._layers.get(path))
            if difference := difference or self._other_detail(path, layer):
                return f"{difference} (at {path})"
        return class_patch([self._layers[path] for path in layers])

    def departure_of_blocks(self, blocks: Mapping[str, nn.Module]) -> str | None:
        """A block may have hooks of its own, since they run around its fused forward."""
        inside: dict[str, nn.Module] = {}
        for path, block in blocks.items():
            difference = _other_type(block, self._layers.get(path)) or _replaced_method(block)
            if difference := difference or self._other_detail(path, block):
                return f"{difference} (at {path})"
            inside |= dict(layers_in(block, f"{path}."))
            for missing in dict(layers_in(self._layers[path], f"{path}.")).keys() - inside.keys():
                return self.departure(inside) or f"a missing layer (at {missing})"
        return self.departure(inside) or class_patch([self._layers[path] for path in blocks])

    def is_model_code_stock(self) -> bool:
        is_the_librarys = self._model_class.__module__.startswith("diffusers.")
        return is_the_librarys and not patch_of(self._model_class, ())

    def _other_detail(self, path: str, layer: nn.Module) -> str | None:
        own, stock = _weight_names(layer), _weight_names(self._layers[path])
        if name := min(own ^ stock, default=None):
            return f"{'an added' if name in own else 'a missing'} {name}"
        return _changed_setting(layer, self._settings[path])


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


def _other_type(layer: Any, stock: Any) -> str | None:
    if is_adapter(layer):
        return "a LoRA that is not fused into the weights"
    if stock is None:
        return f"an added {type(layer).__name__} layer"
    if type(layer) is not type(stock):
        return f"{type(layer).__name__} in place of {type(stock).__name__}"
    return None


def _replaced_method(layer: Any) -> str | None:
    names = own_methods(layer.__class__).intersection(vars(layer))
    return next((f"a replaced method {name}" for name in names if is_replaced(layer, name)), None)


def _difference(layer: Any, stock: Any) -> str | None:
    if difference := _other_type(layer, stock) or _replaced_method(layer):
        return difference
    if (is_replaced(layer, "forward") and not is_sealed(layer)) or any(forward_hooks(layer)):
        return HOOKED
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
