"""One compiled package, and the checks that AOTInductor itself leaves out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ... import Unsupported
from ...toolkit.export import LiveWeights
from ...toolkit.signature import Signature, split_call
from ..torch_private import sizes_satisfy

_ALIGNMENT_BYTES = 16

Strides = tuple[int, ...]


@dataclass(frozen=True)
class Package:
    file: Path
    run: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
    input_strides: Sequence[Strides] | None
    """None for dynamic shapes, whose inputs are contiguous."""
    output: Signature
    size_conditions: str | None
    """For dynamic shapes: what the sizes of the weights and inputs must satisfy."""
    takes_scales: bool = True
    """Packages that 0.1.0 saved hold a LoRA's scales as constants."""

    def __call__(self, weights: list[torch.Tensor], inputs: list[torch.Tensor]) -> Any:
        strides = self.input_strides or map(contiguous_strides, inputs)
        laid_out = map(with_strides, inputs, strides)
        return self.output.filled(self.run([*weights, *laid_out]))


class PackagedForward:
    """Stands in for a module's method, and refuses calls that no package was built for."""

    def __init__(self, name: str, module: nn.Module, packages: Mapping[Signature, Package]) -> None:
        self._name = name
        self._weights = LiveWeights(module, all(each.takes_scales for each in packages.values()))
        self._packages = dict(packages)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        signature, inputs = split_call(args, kwargs)
        weights = self._weights.current()
        package = self._packages.get(signature)
        if package is None:
            package = self._packages[signature] = self._dynamic_for(signature, [*weights, *inputs])
        return package(weights, inputs)

    def _dynamic_for(self, signature: Signature, tensors: list[torch.Tensor]) -> Package:
        sizes = [size for tensor in tensors for size in tensor.shape]
        for built_for, package in self._packages.items():
            if (
                package.size_conditions
                and built_for.without_sizes() == signature.without_sizes()
                and sizes_satisfy(package.size_conditions, sizes)
            ):
                return package
        raise Unsupported(
            f"the AOTInductor package of {self._name} was built for other inputs: "
            f"{next(iter(self._packages)).difference(signature)}"
        )


def with_strides(tensor: torch.Tensor, strides: Strides) -> torch.Tensor:
    """The same values laid out as a package expects; it would misread any other layout."""
    dimensions = zip(tensor.shape, tensor.stride(), strides, strict=True)
    matches = all(size == 1 or actual == wanted for size, actual, wanted in dimensions)
    if matches and tensor.data_ptr() % _ALIGNMENT_BYTES == 0:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def contiguous_strides(tensor: torch.Tensor) -> Strides:
    return torch.empty(tensor.shape, device="meta").stride()


def writable_strides(tensor: torch.Tensor) -> Strides:
    """The tensor's own strides, unless it is expanded: such a layout cannot be copied into."""
    return contiguous_strides(tensor) if 0 in tensor.stride() else tensor.stride()
