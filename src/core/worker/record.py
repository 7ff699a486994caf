"""Eager's generation, call by call: made once, then read by every worker of its environment."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from ..contract.backend import Call
from ..models.tensors import describe, named_leaves, named_tensors
from .distance import Distance, is_inexact, sketch
from .media import Media

CHANGED_INPUT = "input "
"""Before the name of an input that a call wrote to, which then counts among its outputs."""

_OUTPUT_SKETCH = 2**18
_INPUT_SKETCH = 2**12
_LARGEST_INPUT = 1e15
_SKIPS_WORK_BELOW = 0.9
_SAME_FLOPS_ABOVE = 0.98
_GUIDED_STEP = 2
"""So many calls, each of its own shape, may be a single step."""


@dataclass(kw_only=True)
class RecordedCall:
    index: int
    within: str | None
    signature: dict[str, str]
    """The dtype and shape of each input, by name."""
    arguments: dict[str, str]
    """The same for a reader, by the parameters' names."""
    inputs: dict[str, Tensor]
    """Sketches."""
    layout: dict[str, str]
    """The dtype and shape of each output, or its value if it is no tensor."""
    outputs: dict[str, Tensor]
    is_whole: bool
    """Whether `outputs` are the tensors themselves. Those of large repeated calls are sketches."""
    can_be_skipped: bool
    leaves_state: bool
    """Whether it changed what its arguments hold, as in filling a KV cache."""
    layer_runs: int
    reference: dict[str, Tensor] = field(default_factory=dict)
    """The outputs in float32, for a few calls."""
    eager_errors: dict[str, Distance] = field(default_factory=dict)
    moved_by_rounding: dict[str, Distance] = field(default_factory=dict)
    """Under a cache of the workload's own, how far rounding the samples moves each output."""
    flops: int | None = None

    @property
    def shape(self) -> tuple[dict[str, str], bool]:
        """Calls of one shape should do the same work."""
        return self.signature, self.leaves_state

    @property
    def eager_error(self) -> float:
        return max((error.overall for error in self.eager_errors.values()), default=0)

    def as_stored(self, output: Tensor) -> Tensor:
        is_sketched = is_inexact(output) and not self.is_whole
        return sketch(output, _OUTPUT_SKETCH) if is_sketched else output

    def hand_back(self, outputs: dict[str, Tensor]) -> None:
        """Write eager's values into a call's own outputs, so that errors cannot add up.

        In place, a backend that reuses its output's memory does the harm that it really would.
        """
        for name, output in outputs.items() if self.is_whole and not self.within else ():
            if describe(output) == self.layout.get(name) and 0 not in output.stride():
                with torch.inference_mode(output.is_inference()), torch.no_grad():
                    output.copy_(self.outputs[name])


@dataclass
class Record:
    order: list[str] = field(default_factory=list)
    """The names of the outermost targets, as they were called."""
    calls: dict[str, list[RecordedCall]] = field(default_factory=dict)
    result: dict[str, Tensor] = field(default_factory=dict)
    """Sketches of what the generation returned."""
    warnings: dict[str, str] = field(default_factory=dict)
    """Each problem, with its first cause."""
    stateful: set[str] = field(default_factory=set)
    """The targets that carry something from call to call in themselves. Only their first call can
    be made without the others, and none can be repeated."""
    step_cached: set[str] = field(default_factory=set)
    """Those of them whose own cache skips by a threshold, or magnifies rounding as much."""

    def first_of_each_shape(self, name: str) -> list[RecordedCall]:
        firsts = {repr(call.shape): call for call in reversed(self.calls[name])}
        return sorted(firsts.values(), key=lambda call: call.index)

    def like(self, name: str, call: RecordedCall) -> list[RecordedCall]:
        return [other for other in self.calls[name] if other.shape == call.shape]

    def timed_call(self, name: str) -> RecordedCall:
        """The first of the commonest shape: most steps do not fill a KV cache."""
        calls = self.calls[name][:1] if name in self.stateful else self.calls[name]
        counts = Counter(repr(call.shape) for call in calls)
        return min(calls, key=lambda call: (call.leaves_state, -counts[repr(call.shape)]))

    def has_usual_call(self, name: str) -> bool:
        """Whether the timed call can stand for others. It cannot where a cache grows."""
        timed = self.timed_call(name)
        is_unique = len(self.like(name, timed)) == 1 and len(self.calls[name]) > _GUIDED_STEP
        return not (is_unique or timed.leaves_state or name in self.stateful)

    def timed_with(self, name: str) -> list[RecordedCall]:
        """The calls that a target's time stands for."""
        is_usual = self.has_usual_call(name)
        return self.like(name, self.timed_call(name)) if is_usual else self.calls[name]

    def has_signature(self, name: str, call: RecordedCall) -> bool:
        return any(own.signature == call.signature for own in self.calls.get(name, ()))

    def has_other_shapes_than(self, other: "Record") -> bool:
        return not all(other.has_signature(k, call) for k in self.calls for call in self.calls[k])

    def skips_work(self, name: str) -> bool:
        """Whether some calls run fewer layers than others of their shape."""
        groups = (self.like(name, first) for first in self.first_of_each_shape(name))
        return any(differ_in_work([call.layer_runs for call in calls]) for calls in groups)

    def flops_of(self, name: str, call: RecordedCall) -> int | None:
        """Counted on the first call of its shape, unless a later count shows that they differ."""
        alike = self.like(name, call)
        counts = [each.flops for each in alike if each.flops is not None] or [0]
        is_steady = min(counts) >= _SAME_FLOPS_ABOVE * max(counts)
        return alike[0].flops if is_steady and name not in self.stateful else None

    def timed_flops(self, name: str) -> int | None:
        firsts = self.first_of_each_shape(name)
        calls = [self.timed_call(name)] if self.has_usual_call(name) else firsts
        counts = {self.flops_of(name, call) for call in calls}
        return counts.pop() if len(counts) == 1 else None

    def total_flops(self) -> int | None:
        counts = [
            (self.flops_of(name, first), len(self.like(name, first)))
            for name in self.calls
            for first in self.first_of_each_shape(name)
            if not first.within
        ]
        known = [flops * calls for flops, calls in counts if flops is not None]
        return sum(known) if len(known) == len(counts) else None

    def take_state_from(self, other: "Record") -> None:
        """A model's state is the same in every generation, though not each one shows it."""
        self.stateful |= other.stateful & self.calls.keys()
        self.step_cached |= other.step_cached & self.calls.keys()

    def keep_only(self, names: Collection[str]) -> None:
        self.calls = {name: calls for name, calls in self.calls.items() if name in names}
        for call in (call for calls in self.calls.values() for call in calls):
            call.within = call.within if call.within in names else None


def worst_eager_error(calls: Collection[RecordedCall]) -> float | None:
    return max((call.eager_error for call in calls if call.eager_errors), default=None)


def differ_in_work(layer_runs: Collection[int]) -> bool:
    return min(layer_runs) < _SKIPS_WORK_BELOW * max(layer_runs)


def input_leaves(inputs: Call) -> dict[str, Any]:
    return named_leaves({**dict(enumerate(inputs.args)), **inputs.kwargs})


def signature_of(inputs: Call) -> dict[str, str]:
    leaves = sorted(input_leaves(inputs).items())
    return {name: describe(leaf) if isinstance(leaf, Tensor) else "" for name, leaf in leaves}


def output_leaves(output: Any) -> dict[str, Any]:
    """A Python float, an array or a picture is rounded like any other, and judged as a tensor."""

    def judged(leaf: Any) -> Any:
        if isinstance(leaf, Image):
            return torch.from_numpy(np.array(leaf, dtype=np.float32))
        is_array = isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"
        return torch.tensor(leaf) if is_array or isinstance(leaf, float) else leaf

    return {name: judged(leaf) for name, leaf in named_leaves(output).items()}


def outputs_of(output: Any, inputs_before: Call, inputs_after: Call) -> dict[str, Any]:
    before, after = (named_tensors(input_leaves(each)) for each in (inputs_before, inputs_after))
    changed = (name for name in before if name in after and not same(before[name], after[name]))
    return output_leaves(output) | {CHANGED_INPUT + name: after[name] for name in changed}


def layout_of(outputs: dict[str, Any]) -> dict[str, str]:
    def described(leaf: Any) -> str:
        if isinstance(leaf, Tensor):
            return describe(leaf)
        return repr(leaf) if isinstance(leaf, int | str) else "an object"

    return {name: described(leaf) for name, leaf in outputs.items() if leaf is not None}


def sketches_of(leaves: dict[str, Any]) -> dict[str, Tensor]:
    def bounded(tensor: Tensor) -> Tensor:  # masks hold infinities
        if not tensor.is_floating_point():
            return tensor
        return tensor.float().nan_to_num(_LARGEST_INPUT).clamp(-_LARGEST_INPUT, _LARGEST_INPUT)

    return {k: sketch(bounded(v), _INPUT_SKETCH) for k, v in named_tensors(leaves).items()}


def result_of(output: Any, media: Media) -> dict[str, Tensor]:
    shown = {"picture": media.pixels, "sound": media.sound}
    return sketches_of(shown) or sketches_of({"output": output})


def same(first: Tensor, second: Tensor) -> bool:
    if describe(first) != describe(second) or first.device != second.device:
        return False
    return bool(((first == second) | ((first != first) & (second != second))).all())
