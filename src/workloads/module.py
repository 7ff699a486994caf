"""A plain module and one call of it, as a workload."""

from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import nn

from .. import Call, Part, Workload
from ..toolkit.models import copied, map_tensors, tensors_in
from ..toolkit.pipelines.seeded import seeded_tensor
from ..toolkit.pipelines.weights import describe_modules, freeze

_NUDGE = 0.1


class ModuleWorkload(Workload):
    """The constructor of a subclass calls `adopt`."""

    is_pipeline: ClassVar[bool] = False
    parts: tuple[Part, ...] = (Part("model", "model"),)
    step = "model"

    def adopt(self, module: nn.Module, call: Call, other: Call | None, summary: str) -> None:
        """Without `other`, the second set of inputs is made from the first."""
        self.pipeline = SimpleNamespace(model=freeze(module))
        self._call, self._other = call, other or rearranged(call)
        self._summary = summary

    def generate(self) -> Any:
        return self.run(self._call)

    def generate_other(self) -> Any:
        return self.run(self._other)

    def run(self, call: Call) -> Any:
        args, kwargs = copied(call)  # a model may write to its inputs
        return self.pipeline.model(*args, **kwargs)

    def describe(self) -> dict[str, Any]:
        model = self.pipeline.model
        description = {"summary": self._summary, "class": type(model).__name__}
        return description | describe_modules({"model": model})


def rearranged(call: Call) -> Call:
    """Other values that are as valid as these: the same ones, in another order.

    Integers, which may be lengths or offsets, move only when there are no floats to move.
    """
    has_floats = any(tensor.is_floating_point() for tensor in tensors_in(call))

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() == 0 or tensor.is_floating_point() != has_floats:
            return tensor
        return copied(tensor).copy_(tensor.roll(1, -1)) if 0 not in tensor.stride() else tensor

    def nudged(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        noise = seeded_tensor(tensor.shape, 0, "other", tensor.device, tensor.dtype)
        return tensor + _NUDGE * noise.abs()

    other: Call = map_tensors(moved, call)
    is_constant = all(map(torch.equal, tensors_in(call), tensors_in(other)))
    return map_tensors(nudged, call) if is_constant else other
