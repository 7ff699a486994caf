"""Refuse the arguments and methods that a fused model would otherwise ignore."""

import functools
import inspect
from collections.abc import Callable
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
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and not layer.weight.numel():
            what = f"{path} alone, whose weight went to 8 bits; name it in the option skip"
            vars(layer)["forward"] = functools.partial(_refuse_call, target, f"a call of {what}")
        for method in _WEIGHT_METHODS:
            if hasattr(type(layer), method):
                what = f"{method}() on weights that went to 8 bits; load the model again"
                setattr(layer, method, functools.partial(_refuse_call, target, what))


def is_sealed(layer: nn.Module) -> bool:
    return getattr(vars(layer).get("forward"), "func", None) is _refuse_call


def _refuse_call(target: str, what: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise refusal(target, what)


class Arguments:
    """Those of a block's `forward` that its fused form takes. The others must stay unused."""

    def __init__(self, block: str, forward: Function, fused: inspect.Signature) -> None:
        self._block, self._signature, self._fused = block, inspect.signature(forward), fused

    def select(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given, implemented = self._signature.bind(*args, **kwargs).arguments, self._fused.parameters
        for name, value in given.items():
            is_unused = value is None or value is self._signature.parameters[name].default
            if name not in implemented and not (
                is_unused or (isinstance(value, dict) and not value)
            ):
                raise refusal(self._block, f"the argument {name}")
        for name, parameter in implemented.items():
            if parameter.default is parameter.empty and given.get(name) is None:
                raise refusal(self._block, f"a call without {name}")
        return {name: value for name, value in given.items() if name in implemented}
