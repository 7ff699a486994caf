"""Stand around each module of the denoising loop, and answer the skipped steps' calls."""

import functools
import inspect
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import Backend, Call, Target, Unsupported
from ...toolkit.generations import calling_pipeline, require_schedule
from ...toolkit.models import tensors_in
from . import COMPUTED, SKIPPED, ExtrapolateOptions
from .branch import Branch
from .noise import NoiseLevels, require_followable

_TIMESTEP_NAMES = ("timestep", "timesteps", "t", "timestep_ratio", "sigma", "time")

Answer = tuple[Any, Callable[[Any], Any] | None]
"""A guess, or else what to do with the computed output."""


class Extrapolate(Backend):
    needs_example = False
    options: ExtrapolateOptions

    def __init__(self, options: ExtrapolateOptions) -> None:
        super().__init__(options)
        self._timestep_at: dict[str, tuple[int, str]] = {}
        self._thread = threading.local()  # a thread runs one generation at a time

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        require_schedule(pipeline)
        require_followable(pipeline.scheduler)
        for target in targets:
            if getattr(target.module, "is_cache_enabled", False):
                raise Unsupported(f"{type(target.module).__name__} already has a step cache")
            if target.method == "forward" and (place := _timestep_parameter(target.module)):
                self._timestep_at[target.name] = place
        if not self._timestep_at:
            raise Unsupported("cache:extrapolate needs a target that takes a timestep")

    def compile(self, target: Target) -> Callable[..., Any]:
        return target.forward

    def wrap(self, target: Target) -> Callable[..., Any]:
        if target.name not in self._timestep_at:
            return target.forward
        answer = torch.compiler.disable(self._answer)  # under a user's own torch.compile

        @functools.wraps(target.forward, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            guess, note = answer(target.name, Call(args, kwargs))
            return note(target.forward(*args, **kwargs)) if note else guess

        return call

    def _answer(self, name: str, call: Call) -> Answer:
        scheduler = getattr(calling_pipeline(None), "scheduler", None)
        needs_gradients = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(call))
        if scheduler is None or needs_gradients:
            warnings.warn(
                "cache:extrapolate skips nothing outside a pipeline's call, or where gradients "
                "are needed",
                stacklevel=1,
            )
            return None, lambda output: output
        position, keyword = self._timestep_at[name]
        timestep = call.args[position] if position < len(call.args) else call.kwargs.get(keyword)
        generation: Generation | None = getattr(self._thread, "generation", None)
        is_same = generation and generation.noise.timesteps is scheduler.timesteps
        noise = generation.noise if generation and is_same else NoiseLevels(scheduler)
        step = noise.step_under_way(timestep)
        if step >= len(noise.levels):  # after the loop
            return None, lambda output: output
        if not (generation and is_same and step >= generation.step):
            generation = self._thread.generation = self.begin(noise, step)
        return generation.answer(name, step, call)

    def begin(self, noise: NoiseLevels, step: int) -> "Generation":
        return Generation(noise, step, self.options)


class Generation:
    """All that one generation remembers."""

    def __init__(self, noise: NoiseLevels, first: int, options: ExtrapolateOptions) -> None:
        self.noise, self.first, self.step, self._options = noise, first, first, options
        self._schedule = options.schedule_for(len(noise.levels) - first)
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
        branch, is_last = branches[number], step == len(self.noise.levels) - 1
        branch.see(call)
        is_guessed = self._schedule[step - self.first] != COMPUTED and branch.can_guess
        if is_guessed:
            self._guessed_in[name] = step
        if is_last:
            branches[number] = Branch(self.noise, "hold", False)  # which frees its outputs
            if SKIPPED in self._schedule and not self._guessed_in:
                warnings.warn("cache:extrapolate could skip no call of this pipeline", stacklevel=1)
        if is_guessed:
            return branch.guess(step, call), None
        return None, torch.compiler.disable(lambda output: branch.add(step, call, output))

    def _end_step(self) -> None:
        """Where guidance begins or ends, a place in the order may now be the other half's."""
        for name, count in self._calls.items():
            if self._earlier_calls[name] in (0, count):
                continue
            first, second, *_ = branches = self._branches[name]
            if self._guessed_in.get(name) == self.step and not first.is_told_from(second):
                raise Unsupported(
                    f"the number of {name}'s calls changed in a skipped step, and "
                    "cache:extrapolate cannot tell them apart; guide in every step, or in none"
                )
            for branch in branches:
                branch.forget_before(self.step)
        self._earlier_calls, self._calls = self._calls, Counter()


def _timestep_parameter(module: Any) -> tuple[int, str] | None:
    """Its position and name."""
    module = getattr(module, "_orig_mod", module)
    _, *names = inspect.signature(type(module).forward).parameters
    return next(((names.index(name), name) for name in _TIMESTEP_NAMES if name in names), None)
