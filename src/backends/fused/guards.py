"""Checks around every fused call, so that nothing it leaves out is ever ignored."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ... import Unsupported
from ...core.models.tensors import tensors_in
from .stock import Stock, layers_in

Function = Callable[..., Any]

# Of torch's modules, diffusers' models and peft's layers.
_WEIGHT_METHODS = ("state_dict", "load_state_dict", "load_lora_adapter", "fuse_lora", "unmerge")


def refusal(target: str, what: str) -> Unsupported:
    return Unsupported(f"{target}: the fused backends do not implement {what}")


def for_inference(target: str, function: Function, device: torch.device) -> Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in((args, kwargs))):
            raise refusal(target, "gradients; call it under torch.no_grad()")
        # Triton launches on the current GPU, whichever holds the tensors.
        with torch.no_grad(), torch.cuda.device(device if device.type == "cuda" else -1):
            return function(*args, **kwargs)

    return call


def seal_weights(target: str, model: nn.Module) -> None:
    """With some weights freed, a save would write empty ones, and an edit would stop halfway."""

    def refuse(method: str, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(target, f"{method}() on weights that went to fp8; load the model again")

    for layer in model.modules():
        for method in _WEIGHT_METHODS:
            if hasattr(type(layer), method):
                setattr(layer, method, functools.partial(refuse, method))


class Arguments:
    """Those of the model's `forward` that its fused form takes. The others must stay unused."""

    def __init__(self, target: str, forward: Function, implemented: Collection[str]) -> None:
        self._target = target
        self._signature = inspect.signature(forward)
        self._implemented = implemented

    def select(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = self._signature.bind(*args, **kwargs).arguments
        for name, value in given.items():
            is_unused = value is self._signature.parameters[name].default
            is_empty = isinstance(value, dict) and not value
            if name not in self._implemented and not (is_unused or is_empty):
                raise refusal(self._target, f"the argument {name}")
        return {name: value for name, value in given.items() if name in self._implemented}


class ModelWatch:
    """Notices a LoRA, a hook or a move to another device that came after fusing."""

    def __init__(self, target: str, model: nn.Module, stock: Stock) -> None:
        self._target, self._model, self._stock = target, model, stock
        # Holding them keeps their memory valid for a CUDA graph that is already running.
        self._weights = [weight.detach() for weight in _weights(model, dict(layers_in(model)))]

    def before(self, step: Function) -> Function:
        def checked(**inputs: Any) -> Any:
            self.require_unchanged()
            return step(**inputs)

        return checked

    def require_unchanged(self) -> None:
        layers = dict(layers_in(self._model))
        if departure := self._stock.departure(layers):
            raise refusal(self._target, departure)
        if _addresses(_weights(self._model, layers)) != _addresses(self._weights):
            change = "weights that were moved, cast or replaced after fusing"
            raise refusal(self._target, f"{change}; load the model again")


def _weights(model: nn.Module, layers: dict[str, nn.Module]) -> Iterable[Tensor]:
    return (w for layer in (model, *layers.values()) for w in layer.parameters(recurse=False))


def _addresses(weights: Iterable[Tensor]) -> list[int]:
    return [weight.data_ptr() for weight in weights]
