"""Refuse the arguments and methods that a fused model would otherwise ignore."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from torch import nn

from ... import Unsupported

Function = Callable[..., Any]

# Of torch's modules, diffusers' models and peft's layers.
_WEIGHT_METHODS = ("state_dict", "load_state_dict", "load_lora_adapter", "fuse_lora", "unmerge")


def refusal(target: str, what: str) -> Unsupported:
    return Unsupported(f"{target}: the fused backends do not implement {what}")


def seal_weights(target: str, model: nn.Module) -> None:
    """With some weights freed, a save would write empty ones, and an edit would stop halfway."""
    for layer in model.modules():
        for method in _WEIGHT_METHODS:
            if hasattr(type(layer), method):
                setattr(layer, method, functools.partial(_refuse_call, target, method))


def _refuse_call(target: str, method: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise refusal(target, f"{method}() on weights that went to 8 bits; load the model again")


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
