"""Run a workload along eager's record, to reach any call in its context without computing all."""

import copy
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..contract.workload import Part, Workload
from ..models.tensors import named_leaves, named_tensors
from .intercept import Handler, TargetCall, intercepting
from .record import Record, RecordedCall, layout_of

Visitor = Callable[[TargetCall, RecordedCall], None]


class Generation:
    """One way to call a workload, with eager's record of it."""

    record: Record

    def __init__(
        self,
        workload: Workload,
        generate: Callable[[], Any],
        parts: list[Part],
        templates: dict[str, Any] | None = None,
    ) -> None:
        self.workload, self.generate, self.parts = workload, generate, parts
        self.under_cache: set[str] = set()
        """The targets that a cache stage was put on."""
        self.skipped_flops: dict[str, Callable[[], float]] = {}
        """By target, where a stage leaves out a part of some calls."""
        self._templates = {} if templates is None else templates

    def variant(self, generate: Callable[[], Any]) -> "Generation":
        """It shares this one's list of parts, and knows the same of their caches."""
        other = Generation(self.workload, generate, self.parts, self._templates)
        other.under_cache, other.skipped_flops = self.under_cache, self.skipped_flops
        return other

    @property
    def skipping_targets(self) -> set[str]:
        """The targets in which a stage skips work."""
        return {*self.under_cache, *self.skipped_flops}

    def can_repeat(self, name: str) -> bool:
        """Not under a cache, the workload's or a stage's: a repeat would only hit it or grow it."""
        varies = self.workload.is_pipeline and not self.record.has_usual_call(name)
        return not (varies or name in self.skipping_targets or name in self.record.stateful)

    def timed_calls(self, names: Collection[str]) -> dict[str, set[int]]:
        return {name: {self.record.timed_call(name).index} for name in names}

    def run(self, handler: Handler) -> Any:
        with intercepting(self.workload.pipeline, self.parts, handler):
            return self.generate()

    def expected(self, call: TargetCall) -> RecordedCall | None:
        calls = self.record.calls.get(call.name, [])
        return calls[call.index] if call.index < len(calls) else None

    def replay(self, visit: Visitor, wanted: Mapping[str, Collection[int]]) -> Any:
        """Show `visit` those calls in their context. The record answers for as many as it can.

        A call that leaves state has to run. A visit to one spoils that state, so any later visit
        takes a new generation.
        """
        waiting = {(name, index) for name in wanted for index in wanted[name]}
        is_spoilt = False

        def handle(call: TargetCall) -> Any:
            nonlocal is_spoilt
            if (expected := self.expected(call)) is None:
                return call.proceed()
            if (call.name, call.index) in waiting and not is_spoilt:
                waiting.remove((call.name, call.index))
                visit(call, expected)
                is_spoilt = expected.leaves_state
            if expected.leaves_state and not is_spoilt:
                return self._compute(call, expected)
            return self.answer(call)

        output = self.run(handle)
        while is_spoilt and waiting:
            is_spoilt = False
            output = self.run(handle)
        return output

    def can_skip(self, call: TargetCall) -> bool:
        expected = self.expected(call)
        return bool(
            expected and expected.can_be_skipped and _key(call.name, expected) in self._templates
        )

    def answer(self, call: TargetCall) -> Any:
        """Eager's output. It takes no work once any call has shown the output's structure."""
        if (expected := self.expected(call)) is None:
            return call.proceed()
        if self.can_skip(call):
            template, devices = self._templates[_key(call.name, expected)]
            return _with_tensors(
                template,
                lambda name, blank: torch.empty_like(blank, device=devices[name]).copy_(
                    expected.outputs[name]
                ),
            )
        return self._compute(call, expected)

    def _compute(self, call: TargetCall, expected: RecordedCall) -> Any:
        output = call.proceed()
        self.learn_structure(call, expected, output)
        expected.hand_back(named_tensors(output))
        return output

    def learn_structure(self, call: TargetCall, expected: RecordedCall, output: Any) -> None:
        is_new = expected.can_be_skipped and _key(call.name, expected) not in self._templates
        if is_new and layout_of(named_leaves(output)) == expected.layout:
            blank = _with_tensors(output, lambda _, each: torch.empty_like(each, device="meta"))
            devices = {name: tensor.device for name, tensor in named_tensors(output).items()}
            self._templates[_key(call.name, expected)] = blank, devices

    def load(self, file: Path) -> bool:
        if exists := file.exists():
            self._file = file
            self.release_record()
        return exists

    def release_record(self) -> None:
        """Map it afresh, since the pages that were read count as this process's memory."""
        self.record = torch.load(self._file, mmap=True, weights_only=False)  # this run wrote it

    def save(self, file: Path) -> None:
        partial = file.with_suffix(".partial")
        with partial.open("wb") as stream:  # for a full disk's own error
            torch.save(self.record, stream)
        partial.replace(file)
        self.load(file)  # mapped, it takes as little memory as in a later worker


def _key(name: str, call: RecordedCall) -> str:
    return f"{name} {call.layout}"


def _with_tensors(tree: Any, replace: Callable[[str, Tensor], Tensor]) -> Any:
    memo = {id(tensor): replace(name, tensor) for name, tensor in named_tensors(tree).items()}
    return copy.deepcopy(tree, memo)
