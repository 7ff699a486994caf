"""One compiled package, and the checks that AOTInductor itself leaves out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ... import Unsupported
from ..signature import Signature, split_call
from .weights import LiveWeights

_ALIGNMENT_BYTES = 16

Strides = tuple[int, ...]


@dataclass(frozen=True)
class Package:
    run: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
    input_strides: Sequence[Strides]
    output: Signature

    def __call__(self, weights: list[torch.Tensor], inputs: list[torch.Tensor]) -> Any:
        laid_out = map(with_strides, inputs, self.input_strides)
        return self.output.filled(self.run([*weights, *laid_out]))


class PackagedForward:
    """Stands in for a module's method, and refuses calls that no package was built for."""

    def __init__(self, name: str, module: nn.Module, packages: Mapping[Signature, Package]) -> None:
        self._name = name
        self._weights = LiveWeights(module)
        self._packages = packages

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        signature, inputs = split_call(args, kwargs)
        package = self._packages.get(signature)
        if package is None:
            raise Unsupported(
                f"the AOTInductor package of {self._name} was built for other inputs: "
                f"{next(iter(self._packages)).difference(signature)}"
            )
        return package(self._weights.current(), inputs)


def with_strides(tensor: torch.Tensor, strides: Strides) -> torch.Tensor:
    """The same values laid out as a package expects; it would misread any other layout."""
    dimensions = zip(tensor.shape, tensor.stride(), strides, strict=True)
    matches = all(size == 1 or actual == wanted for size, actual, wanted in dimensions)
    if matches and tensor.data_ptr() % _ALIGNMENT_BYTES == 0:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def writable_strides(tensor: torch.Tensor) -> Strides:
    """The tensor's own strides, unless it is expanded: such a layout cannot be copied into."""
    return tensor.contiguous().stride() if 0 in tensor.stride() else tensor.stride()
