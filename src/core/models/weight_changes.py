"""What a stage did to the tensors themselves: their layout, and their values."""

import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from .tensors import in_mode_of
from .torch_private import own_tensors, write_counts
from .weight_samples import WeightSamples


class Layout(NamedTuple):
    address: int
    strides: tuple[int, ...]
    requires_grad: bool | None
    device: torch.device | None
    """Each of the last two is None if the stage left it alone."""

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tensor.data_ptr(), tensor.stride(), tensor.requires_grad, tensor.device)

    def left_for(self, now: Self) -> Self:
        """Without what the stage left alone, in which the user's later choice stays."""
        alike = (k for k in ("requires_grad", "device") if getattr(self, k) == getattr(now, k))
        return self._replace(**dict.fromkeys(alike))  # type: ignore[arg-type]

    def apply_to(self, tensor: Tensor) -> None:
        """With memory of its own. Other strides would choose other kernels, and other roundings."""
        if tensor.data_ptr() != self.address and 0 not in self.strides:
            with in_mode_of(tensor):
                new = tensor.new_empty_strided(tensor.shape, self.strides, device=self.device)
                tensor.data = new.copy_(tensor)
        if self.requires_grad is not None:
            tensor.requires_grad_(self.requires_grad)


class WeightChanges:
    """Create it before the stage. It keeps no weight alive."""

    def __init__(self, layers: Iterable[tuple[str, nn.Module]]) -> None:
        self._tensors = weakref.WeakValueDictionary(
            {
                f"{path}.{name}": tensor
                for path, layer in layers
                for table in own_tensors(layer)
                for name, tensor in table.items()
                if type(tensor) in (nn.Parameter, Tensor) and tensor.layout == torch.strided
            }
        )
        self._layouts = {name: Layout.of(tensor) for name, tensor in self._tensors.items()}
        self._marks, self._samples = self._read_marks(), WeightSamples(self._sampled())

    def moved(self) -> Iterator[tuple[Tensor, Layout]]:
        """With the layout that each had."""
        for name, tensor in self._tensors.items():
            if (now := Layout.of(tensor)) != (before := self._layouts[name]):
                yield tensor, before.left_for(now)

    def overwritten(self) -> dict[str, Tensor]:
        """The parameters that have other values, or none."""
        names = [name for name, mark in self._read_marks().items() if mark != self._marks[name]]
        names = names or list(self._samples.changed(self._sampled()))
        return {name: self._tensors[name] for name in names}

    def _parameters(self) -> dict[str, Tensor]:
        """A buffer may be state, which the example's calls change."""
        return {k: each for k, each in self._tensors.items() if isinstance(each, nn.Parameter)}

    def _read_marks(self) -> dict[str, object]:
        parameters = self._parameters()
        counted = zip(parameters.items(), write_counts([*parameters.values()]), strict=True)
        return {name: (each.shape, each.dtype, count) for (name, each), count in counted}

    def _sampled(self) -> dict[str, Tensor]:
        """A convolution's weight is read in an order that `channels_last` does not change."""
        parameters = self._parameters().items()
        return {k: w.detach()[:1].contiguous() if w.dim() > 3 else w for k, w in parameters}
