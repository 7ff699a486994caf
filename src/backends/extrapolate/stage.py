"""Stand around each module of the denoising loop, and answer the skipped steps' calls."""

import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ... import Backend, Call, Target, Unsupported
from ...toolkit.generations import calling_pipeline, require_schedule
from ...toolkit.models import tensors_in
from . import ExtrapolateOptions
from .calibration import fit
from .generation import Answer, Begin, Generation
from .noise import NoiseLevels, require_followable

_TIMESTEP_NAMES = ("timestep", "timesteps", "t", "timestep_ratio", "sigma", "time")


class Extrapolate(Backend):
    needs_example = False
    options: ExtrapolateOptions

    def __init__(self, options: ExtrapolateOptions, begin: Begin = Generation) -> None:
        super().__init__(options)
        self._begin = begin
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

    def calibrate(
        self, strengths: Sequence[Mapping[str, Any]], judge: Callable[[Backend], float]
    ) -> Sequence[Mapping[str, Any]]:
        if self.options.schedule:
            return []
        return fit(self.options, strengths, lambda *arguments: judge(Extrapolate(*arguments)))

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
            generation = self._thread.generation = self._begin(noise, step, self.options)
        return generation.answer(name, step, call)


def _timestep_parameter(module: Any) -> tuple[int, str] | None:
    """Its position and name."""
    module = getattr(module, "_orig_mod", module)
    _, *names = inspect.signature(type(module).forward).parameters
    return next(((names.index(name), name) for name in _TIMESTEP_NAMES if name in names), None)
