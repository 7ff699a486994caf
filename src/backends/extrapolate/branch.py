"""One call that recurs in every step, such as a half of guidance, and a guess at its output."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import Call, Unsupported
from ...toolkit.models import map_tensors, named_leaves, tensors_in
from . import Method
from .noise import NoiseLevels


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
        """The arguments that were the same in all its calls: the prompt's embeddings, above all."""
        self._calls = 0

    @property
    def can_guess(self) -> bool:
        return bool(self._points)

    def see(self, call: Call) -> None:
        """Starts afresh if the call has other shapes, or another of the arguments that stay."""
        leaves = named_leaves(call)
        shapes = {name: getattr(leaf, "shape", None) for name, leaf in leaves.items()}
        same = {k: mark for k, mark in self._fixed.items() if _is_marked(leaves.get(k), mark)}
        if shapes != self._shapes or (self._calls > 1 and len(same) < len(self._fixed)):
            self._points, self._calls = [], 0
            same = {name: _mark(leaf) for name, leaf in leaves.items()}
        self._shapes, self._fixed, self._calls = shapes, same, self._calls + 1

    def is_told_from(self, other: "Branch") -> bool:
        """Whether `see` would notice one of the other's calls."""
        tensors = ((k, mark) for k, mark in self._fixed.items() if isinstance(mark, weakref.ref))
        return any(other._fixed.get(name) is not mark for name, mark in tensors)

    def forget_before(self, step: int) -> None:
        self._points = [point for point in self._points if point.step >= step]

    def add(self, step: int, call: Call, output: Any) -> Any:
        """Returns the output to go on with."""
        if not all(isinstance(each, _PLAIN) for each in named_leaves(output).values()):
            self._points = []  # such as a cache of keys and values, which the next step reads
            return output
        # Copies, since a pipeline or a CUDA graph may write to them.
        tensors = [tensor.detach().clone() for tensor in tensors_in(output)]
        self._output = _filled(output, tensors)
        if self._holds_the_clean_sample:
            of_output, of_sample = self._noise.denoising(step)
            tensors[0] = _mixed(tensors[0].float(), of_output, call, of_sample)
        points = [*self._points, _Point(step, tensors)]
        self._points = points[-1:] if self._method == "hold" else points[-2:]
        return self._corrected(output, points) if self._method == "corrected" else output

    def guess(self, step: int, call: Call) -> Any:
        tensors = self._on_line(self._points, self._noise.levels[step])
        if self._holds_the_clean_sample:
            of_output, of_sample = self._noise.denoising(step)
            noisy = _mixed(tensors[0], 1 / of_output, call, -of_sample / of_output)
            tensors[0] = noisy.to(tensors_in(self._output)[0].dtype)
        return _filled(self._output, tensors)

    def _on_line(self, points: list[_Point], level: float) -> list[Tensor]:
        first, last = points[0], points[-1]
        start, end = self._noise.levels[first.step], self._noise.levels[last.step]
        weight = (level - start) / (end - start) if end != start else 1
        return [
            torch.lerp(a, b, weight) if b.is_floating_point() else b.clone()
            for a, b in zip(first.tensors, last.tensors, strict=True)
        ]

    def _corrected(self, output: Any, points: list[_Point]) -> Any:
        """This step also makes up for what the guesses before it are now seen to have missed."""
        levels, now = [*self._noise.levels, 0.0], points[-1]
        skipped = range(points[-2].step + 1, now.step) if len(points) > 1 else range(0)
        length = levels[now.step] - levels[now.step + 1]
        if not (skipped and length):
            return output
        covered = levels[skipped[0]] - levels[now.step]
        middle = sum(levels[n] * (levels[n] - levels[n + 1]) for n in skipped) / covered
        better, guessed = self._on_line(points[-2:], middle), self._on_line(points[:-1], middle)
        tensors = [
            own + covered / length * (a - b) if own.is_floating_point() else own
            for own, a, b in zip(tensors_in(output), better, guessed, strict=True)
        ]
        return _filled(output, tensors)


_PLAIN = Tensor | int | float | str | None


def _mark(leaf: Any) -> Any:
    return weakref.ref(leaf) if isinstance(leaf, Tensor) else leaf


def _is_marked(leaf: Any, mark: Any) -> bool:
    """Tensors by identity, since comparing their values would wait for the GPU."""
    if isinstance(mark, weakref.ref):
        return leaf is not None and mark() is leaf
    return leaf is mark or (isinstance(mark, int | float | str) and leaf == mark)


def _filled(output: Any, tensors: list[Tensor]) -> Any:
    replacements = iter(tensors)
    return map_tensors(lambda _: next(replacements), output)


def _mixed(output: Tensor, factor: float, call: Call, of_sample: float) -> Tensor:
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
