"""All that is learnt about a target outside the timed calls: FLOPs, accuracy, eager layers."""

import math

import torch

from ..models.evidence import LayerCounter
from ..results.model import TargetFigures
from .accuracy import Finding, Gate
from .flops import count_flops
from .subject import Subject


class Inspector:
    """Create it while the model is eager: a backend may change or free anything."""

    def __init__(self, subject: Subject, dtype: torch.dtype) -> None:
        self.name = subject.name
        self._subject = subject
        self._findings: list[Finding] = []
        self._inputs = subject.input_shapes()
        self._flops = count_flops(subject.repeatable(subject.timed_call))
        self._layers = LayerCounter(subject.module)
        self._eager_layer_runs = self._count_layer_runs()
        self.gate = Gate(self.name, subject.module, subject.invoke, subject.checked_calls, dtype)

    def eager_share(self) -> float | None:
        if not self._eager_layer_runs:
            return None
        return min(1.0, self._count_layer_runs() / self._eager_layer_runs)

    def check_accuracy(self, tolerance: float | None) -> str | None:
        """What is wrong with the target's outputs now, if anything."""
        findings = self.gate.check(tolerance)
        self._findings += findings
        faults = (finding for finding in findings if finding.fault)
        worst = max(faults, key=lambda finding: finding.error, default=None)
        return f"{self.name} {worst.fault}" if worst else None

    @property
    def error_limit(self) -> float:
        return max(finding.limit for finding in self._findings)

    def fill_in_eager(self, figures: TargetFigures) -> None:
        self._fill_in(figures)
        figures.error = max(self.gate.eager_errors)

    def fill_in_compiled(self, figures: TargetFigures) -> None:
        self._fill_in(figures)
        worst = max(self._findings, key=lambda finding: (bool(finding.fault), finding.error))
        figures.error = worst.error if math.isfinite(worst.error) else None
        figures.error_limit = worst.limit

    def _fill_in(self, figures: TargetFigures) -> None:
        figures.flops = self._flops
        figures.inputs = self._inputs
        figures.inputs_checked = len(self.gate.inputs)
        figures.calls_per_generation = self._subject.seen.count

    def _count_layer_runs(self) -> int:
        return self._layers.count(self._subject.repeatable(self._subject.timed_call))
