"""What one generation remembers: which steps run, and the latest outputs of each call."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ... import Call, Unsupported
from . import COMPUTED, ExtrapolateOptions, latest_computed
from .branch import Branch, Mix
from .noise import NoiseLevels

Answer = tuple[Any, Callable[[Any], Any] | None]
"""A guess and None, or else None and the function that the computed output must go through."""


class History:
    def __init__(self, noise: NoiseLevels, first: int, options: ExtrapolateOptions) -> None:
        self.noise, self.first, self.step, self._options = noise, first, first, options
        self._schedule = options.schedule_for(len(noise.levels) - first)
        if options.weights and noise.is_stochastic:
            raise Unsupported(
                "cache:extrapolate has weights for a scheduler that adds no noise, and this one "
                "does; tune again, or apply it by name with keep alone"
            )
        self._branches: dict[str, list[Branch]] = defaultdict(list)
        """By target, in the order of their calls within a step."""
        self._calls, self._earlier_calls = Counter[str](), Counter[str]()
        self._guessed_in: dict[str, int] = {}

    def answer(self, name: str, step: int, call: Call) -> Answer:
        if step != self.step:
            self._end_step()
            self.step = step
        branches, number = self._branches[name], self._calls[name]
        self._calls[name] += 1
        if number == len(branches):
            is_denoiser = "controlnet" not in name.lower()
            branches.append(Branch(self.noise, self._options.method, is_denoiser))
        branch = branches[number]
        branch.see(step, call)
        is_skipped = self._schedule[step - self.first] != COMPUTED
        if branch.can_guess and (is_skipped or self._options.weights):  # they mix every step
            self._guessed_in[name] = step
            if is_skipped:
                return branch.guess(step, call, self._mix()), None
        steps = len(self.noise.levels)
        if step == steps - 1 and self._options.skips_any_of(steps) and not self._guessed_in:
            warnings.warn("cache:extrapolate could skip no call of this pipeline", stacklevel=1)
        return None, torch.compiler.disable(lambda output: self.add(branch, call, output))

    def add(self, branch: Branch, call: Call, output: Any) -> Any:
        return branch.add(self.step, call, output, self._mix())

    def _mix(self) -> Mix:
        position, weights = self.step - self.first, self._options.weights
        steps = (self.first + each for each in latest_computed(self._schedule, position))
        return dict(zip(steps, weights[position], strict=False)) if weights else {}

    def _end_step(self) -> None:
        """Where guidance begins or ends, a place in the order may now be the other half's."""
        for name, count in self._calls.items():
            if self._earlier_calls[name] in (0, count):
                continue
            first, second, *_ = branches = self._branches[name]
            if self._guessed_in.get(name) == self.step and not first.is_told_from(second):
                raise Unsupported(
                    f"the number of {name}'s calls changed amid guessed steps, and "
                    "cache:extrapolate cannot tell them apart; guide in every step, or in none"
                )
            for branch in branches:
                branch.forget_before(self.step)
        self._earlier_calls, self._calls = self._calls, Counter()


Begin = Callable[[NoiseLevels, int, ExtrapolateOptions], History]
