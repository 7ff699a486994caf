"""Refuse the arguments that a fused block would otherwise ignore."""

import inspect
from collections.abc import Callable
from typing import Any

from ... import Unsupported

Function = Callable[..., Any]


def refusal(target: str, what: str) -> Unsupported:
    return Unsupported(f"{target}: the fused backends do not implement {what}")


def without_lora_scale(
    target: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[float, dict[str, Any]]:
    """The model would write it into every LoRA, where no CUDA graph could see it."""
    if any(isinstance(each, dict) and "scale" in each for each in args):
        raise refusal(target, "a LoRA's scale in an argument that is given by position")
    for name, options in kwargs.items():
        if name.endswith("attention_kwargs") and "scale" in (options or ()):
            others = {key: value for key, value in options.items() if key != "scale"}
            return float(options["scale"]), kwargs | {name: others or None}
    return 1.0, kwargs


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
