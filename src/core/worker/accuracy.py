"""Judge a target's outputs against a float32 reference, relative to eager's own error."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..contract.backend import Call
from ..errors import BenchError
from ..models.tensors import copied, describe, tensors_in
from .reference import float32_module, in_float32

EAGER_ERROR_FACTOR = 2
ERROR_FLOOR = {torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 4e-3}
"""Eager's error can be 0, and reordered arithmetic must still pass."""

Invoke = Callable[[Call], Any]


@dataclass(frozen=True)
class Finding:
    """How one output compares. `error` is infinite if it cannot be compared at all."""

    error: float
    limit: float
    fault: str | None


class Gate:
    """The references of one target. Build it while the model is still eager."""

    def __init__(
        self,
        name: str,
        module: torch.nn.Module,
        invoke: Invoke,
        inputs: Sequence[Call],
        dtype: torch.dtype,
    ) -> None:
        self.inputs = inputs
        self._invoke = invoke
        self._floor = ERROR_FLOOR[dtype]
        with float32_module(module):
            self._references = [_kept(invoke(in_float32(copied(call)))) for call in inputs]
        self.eager_errors = [
            relative_error(tensors_in(invoke(copied(call))), reference)
            for call, reference in zip(inputs, self._references, strict=True)
        ]
        for reference, eager_error in zip(self._references, self.eager_errors, strict=True):
            _require_meaningful(name, reference, eager_error)

    def check(self, tolerance: float | None) -> list[Finding]:
        """Run the target as it is now on every input."""
        findings = []
        for call, reference, eager_error in zip(
            self.inputs, self._references, self.eager_errors, strict=True
        ):
            limit = max(EAGER_ERROR_FACTOR * eager_error, self._floor, tolerance or 0)
            findings.append(_judge(tensors_in(self._invoke(copied(call))), reference, limit))
        return findings

    def output_survives_next_call(self) -> bool:
        """CUDA graphs write each result into the same memory, unless the backend copies it."""
        first = tensors_in(self._invoke(copied(self.inputs[0])))
        kept = [tensor.clone() for tensor in first]
        self._invoke(copied(self.inputs[-1]))
        try:
            return all(map(_same, first, kept))
        except RuntimeError:  # Inductor poisons the outputs that it has overwritten
            return False


def relative_error(outputs: Sequence[torch.Tensor], references: Sequence[torch.Tensor]) -> float:
    """The largest relative L2 error of any output, so that a large one cannot hide a small one."""
    worst = 0.0
    for output, reference in zip(outputs, references, strict=True):
        exact = reference.to(output.device).double()
        error = ((output.double() - exact).norm() / (exact.norm().item() or 1)).item()
        worst = max(worst, error if math.isfinite(error) else math.inf)
    return worst


def _judge(outputs: list[torch.Tensor], reference: list[torch.Tensor], limit: float) -> Finding:
    if [tensor.shape for tensor in outputs] != [tensor.shape for tensor in reference]:
        got = ", ".join(map(describe, outputs)) or "no tensor"
        wanted = ", ".join(str(list(tensor.shape)) for tensor in reference)
        return Finding(math.inf, limit, f"returned {got} instead of shape {wanted}")
    error = relative_error(outputs, reference)
    if math.isinf(error):
        return Finding(error, limit, "returned NaN or infinity")
    fault = f"has error {error:.3g}, above the limit of {limit:.3g}" if error > limit else None
    return Finding(error, limit, fault)


def _require_meaningful(name: str, reference: list[torch.Tensor], eager_error: float) -> None:
    """Against these references any backend would pass, or none."""
    if not any(tensor.any() for tensor in reference):
        problem = "returns no tensor, or only zeros"
    elif not all(tensor.isfinite().all() for tensor in reference):
        problem = "returns NaN or infinity in float32"
    elif math.isinf(eager_error):
        problem = "returns NaN or infinity in eager; try another --dtype"
    elif EAGER_ERROR_FACTOR * eager_error >= 1:
        problem = f"has error {eager_error:.2g} already in eager; is it random, or --dtype too low?"
    else:
        return
    raise BenchError(f"the workload's accuracy cannot be checked: {name} {problem}")


def _kept(output: Any) -> list[torch.Tensor]:
    # On the host, references stay out of the GPU's peak memory.
    return [tensor.to("cpu", copy=True) for tensor in tensors_in(output)]


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
