"""Stand around each module of the denoising loop, and answer the skipped steps' calls."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ... import Backend, Call, Target, Unsupported
from ...toolkit.generations import current_generation, require_schedule
from ...toolkit.models import original_module, tensors_in
from ...toolkit.schedule import takes_a_timestep, timestep_reader
from . import ExtrapolateOptions
from .calibration import fit
from .history import Answer, Begin, History
from .noise import NoiseLevels, require_followable, warm_up_steps


class Extrapolate(Backend):
    needs_example = False
    options: ExtrapolateOptions

    def __init__(self, options: ExtrapolateOptions, begin: Begin = History) -> None:
        super().__init__(options)
        self._begin = begin
        self._timestep_readers: dict[str, Callable[[Call], Any]] = {}

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        require_schedule(pipeline)
        require_followable(pipeline.scheduler)
        for target in targets:
            if getattr(target.module, "is_cache_enabled", False):
                raise Unsupported(f"{type(target.module).__name__} already has a step cache")
            model = original_module(target.module)
            if target.method == "forward" and takes_a_timestep(model):
                self._timestep_readers[target.name] = timestep_reader(model)
        if not self._timestep_readers:
            raise Unsupported("cache:extrapolate needs a target that takes a timestep")
        self._pipeline = pipeline

    def compile(self, target: Target) -> Callable[..., Any]:
        return target.forward

    def wrap(self, target: Target) -> Callable[..., Any]:
        if target.name not in self._timestep_readers:
            return target.forward
        # A user's own torch.compile gets the model, and none of this.
        answer, apply = map(torch.compiler.disable, (self._answer, lambda f, output: f(output)))

        def call(*args: Any, **kwargs: Any) -> Any:
            guess, finish = answer(target.name, Call(args, kwargs))
            return apply(finish, target.forward(*args, **kwargs)) if finish else guess

        untraced = torch.compiler.disable(call, recursive=False)
        return functools.wraps(target.forward, updated=())(untraced)

    def calibrate(
        self, strengths: Sequence[Mapping[str, Any]], judge: Callable[[Backend], float]
    ) -> Sequence[Mapping[str, Any]]:
        if self.options.schedule:
            return []
        return fit(self.options, strengths, lambda *arguments: judge(Extrapolate(*arguments)))

    def _answer(self, name: str, call: Call) -> Answer:
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(call)):
            warnings.warn("cache:extrapolate skips no call that needs gradients", stacklevel=1)
            return None, lambda output: output
        generation = current_generation(self._pipeline, self._timestep_readers[name](call))
        schedule, step = generation.schedule, generation.schedule.index
        if step is None or not warm_up_steps(schedule) <= step < len(schedule.source):
            return None, lambda output: output
        history: History | None = generation.state.get(self)
        if not history or step < history.step:
            history = self._begin(NoiseLevels(schedule), step, self.options)
            generation.state[self] = history
        return history.answer(name, step, call)
