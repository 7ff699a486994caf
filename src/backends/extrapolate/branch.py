"""One call that recurs in every step, such as a half of guidance, and a guess at its output."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import Call, Unsupported
from ...toolkit.models import map_tensors, named_leaves, tensors_in, write_counts
from . import MIXED_OUTPUTS, Method
from .edits import EditWatch
from .noise import NoiseLevels

Mix = Mapping[int, float]
"""By step, the weight of its output."""


class _Point(NamedTuple):
    step: int
    tensors: list[Tensor]


class Branch:
    def __init__(self, noise: NoiseLevels, method: Method, is_denoiser: bool) -> None:
        self._noise, self._method = noise, "hold" if noise.is_stochastic else method
        # New noise is in the next output, but not in what that says of the clean sample.
        self._holds_the_clean_sample = noise.is_stochastic and is_denoiser
        self.is_denoiser = is_denoiser
        self._points: list[_Point] = []
        self._output: Any = None
        self._shapes: dict[str, Any] = {}
        self._fixed: dict[str, Any] = {}
        """The arguments that were the same in its last two calls, such as a prompt's embeddings."""
        self._recent: list[dict[str, Any]] = []
        """The marks of those calls' arguments."""
        self._edits = EditWatch(noise)

    @property
    def can_guess(self) -> bool:
        return bool(self._points)

    def see(self, step: int, call: Call) -> None:
        """Starts afresh on an edit, other forms, a change to what stayed, or one that returns."""
        leaves = named_leaves(call)
        shapes = {name: _form_of(leaf) for name, leaf in leaves.items()}
        marks = {name: _mark(leaf) for name, leaf in leaves.items()}
        before, last = [{}, {}, *self._recent][-2:]
        same = {name: mark for name, mark in marks.items() if _is_same(mark, last.get(name, ()))}
        was_seen = (
            name in self._fixed or (isinstance(mark, _Mark) and _is_same(mark, before[name]))
            for name, mark in marks.items()
            if name in before and name not in same
        )
        if self._edits.sees_edit(step, leaves) or shapes != self._shapes or any(was_seen):
            self._points = []
        self._shapes, self._fixed, self._recent = shapes, same if last else marks, [last, marks]

    def is_told_from(self, other: "Branch") -> bool:
        """Whether `see` would notice one of the other's calls."""
        tensors = ((k, mark) for k, mark in self._fixed.items() if isinstance(mark, _Mark))
        return any(not _is_same(mark, other._fixed.get(name)) for name, mark in tensors)

    def forget_before(self, step: int) -> None:
        self._points = [point for point in self._points if point.step >= step]

    def add(self, step: int, call: Call, output: Any, mix: Mix) -> Any:
        """Returns the output to go on with."""
        if not all(isinstance(each, _PLAIN) for each in named_leaves(output).values()):
            self._points = []  # such as a cache of keys and values, which the next step reads
            return output
        # Copies, since a pipeline or a CUDA graph may write to them.
        tensors = [tensor.detach().clone() for tensor in tensors_in(output)]
        if [*map(_form_of, tensors)] != [*map(_form_of, tensors_in(self._output))]:
            self._points = []
        self._output = _filled(output, tensors)
        if self._holds_the_clean_sample:
            of_output, of_sample = self._noise.denoising(step)
            tensors[0] = _with_sample(tensors[0].float(), of_output, call, of_sample)
        self._points = [*self._points, _Point(step, tensors)][-MIXED_OUTPUTS:]
        return _filled(output, mixed) if (mixed := self._mixed(mix)) else output

    def guess(self, step: int, call: Call, mix: Mix) -> Any:
        tensors = self._mixed(mix) or self._on_line(self._noise.levels[step])
        if self._holds_the_clean_sample:
            of_output, of_sample = self._noise.denoising(step)
            noisy = _with_sample(tensors[0], 1 / of_output, call, -of_sample / of_output)
            tensors[0] = noisy.to(tensors_in(self._output)[0].dtype)
        return _filled(self._output, tensors)

    def _on_line(self, level: float) -> list[Tensor]:
        last = self._points[-1]
        first = last if self._method == "hold" else self._points[-2:][0]
        start, end = self._noise.levels[first.step], self._noise.levels[last.step]
        weight = (level - start) / (end - start) if end != start else 1
        return [
            torch.lerp(a, b, weight) if b.is_floating_point() else b.clone()
            for a, b in zip(first.tensors, last.tensors, strict=True)
        ]

    def _mixed(self, mix: Mix) -> list[Tensor] | None:
        """None unless it has those steps' outputs, which a second denoiser at first has not."""
        if not (self.is_denoiser and [point.step for point in self._points] == list(mix)):
            return None
        histories = zip(*(point.tensors for point in self._points), strict=True)
        return [_weighted_sum(each, mix.values()) for each in histories]


_PLAIN = Tensor | int | float | str | None


class _Mark(NamedTuple):
    """A tensor by its identity and its count of writes. Its values would wait for the GPU."""

    tensor: weakref.ref[Tensor]
    writes: int


def _form_of(leaf: Any) -> Any:
    """A text is a mode, such as whether a cache of keys and values is to be filled or read."""
    return leaf if isinstance(leaf, str) else getattr(leaf, "shape", None)


def _mark(leaf: Any) -> Any:
    return _Mark(weakref.ref(leaf), *write_counts([leaf])) if isinstance(leaf, Tensor) else leaf


def _is_same(mark: Any, other: Any) -> bool:
    if isinstance(mark, _Mark) and isinstance(other, _Mark):
        return mark.tensor is other.tensor and mark.writes == other.writes
    return mark is other or (isinstance(mark, int | float | str) and mark == other)


def _filled(output: Any, tensors: list[Tensor]) -> Any:
    replacements = iter(tensors)
    return map_tensors(lambda _: next(replacements), output)


def _weighted_sum(tensors: Sequence[Tensor], weights: Iterable[float]) -> Tensor:
    """In float32, since the terms nearly cancel."""
    if not tensors[-1].is_floating_point():
        return tensors[-1].clone()
    total = torch.zeros_like(tensors[-1], dtype=torch.float32)
    for tensor, weight in zip(tensors, weights, strict=True):
        total.add_(tensor, alpha=weight)
    return total.to(tensors[-1].dtype)


def _with_sample(output: Tensor, factor: float, call: Call, of_sample: float) -> Tensor:
    """Further channels of the sample are its conditions, and of the output a learnt variance."""
    sample = tensors_in(call)[0]
    if (len(sample), sample.shape[2:]) != (len(output), output.shape[2:]):
        raise Unsupported(
            "this scheduler adds new noise in every step, which cache:extrapolate can follow only "
            "if the denoiser's output has its sample's shape; use a deterministic scheduler"
        )
    mixed, channels = output.clone(), min(sample.shape[1], output.shape[1])
    mixed[:, :channels].mul_(factor).add_(sample[:, :channels], alpha=of_sample)
    return mixed
