"""A base for a cache that skips layers within a denoiser, such as another library's."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from ..core.contract.backend import Call, Target
from ..core.errors import Unsupported
from ..core.models.capture import is_outside_generations
from .cache_trial import find_fault, kind_of
from .generations import current_generation
from .models import shapes_in
from .schedule import Schedule, timestep_reader

_TRIAL_STEPS = 1000


def refusal(cache: str, reason: str) -> Unsupported:
    return Unsupported(f"{cache} {reason}. Use cache:extrapolate, which needs nothing of a model")


def require_one_gpu(cache: str, model: Any) -> None:
    """For a cache that decides by the tokens that it sees. The other ranks would wait for ever."""
    if getattr(getattr(model, "_parallel_config", None), "context_parallel_config", None):
        raise refusal(
            cache, "cannot run under context parallelism: each GPU would decide by itself"
        )


class Step(NamedTuple):
    """Where a call stands in the whole schedule, of which img2img runs only the end."""

    number: int
    """From 0."""
    total: int
    timestep: float
    sigma: float | None
    is_trial: bool = False
    """The call repeats the one before, to see what a skipped step gives. Skip it if you can."""


@dataclass
class _Branches:
    """A step has a call for each branch of guidance, and each branch has a state of its own."""

    step: int = -1
    steps_taken: int = 0
    calls: Counter[object] = field(default_factory=Counter)
    before: dict[object, Any] = field(default_factory=dict)
    now: dict[object, Any] = field(default_factory=dict)

    def move_to(self, schedule: Schedule) -> None:
        if schedule.steps_taken != self.steps_taken:
            step = schedule.index or 0
            is_next = schedule.steps_taken == self.steps_taken + 1 and step > self.step
            self.before, self.now = self.now if is_next else {}, {}
            self.step, self.steps_taken, self.calls = step, schedule.steps_taken, Counter()

    def state_of(self, branch: object, new: Callable[[], Any]) -> Any:
        self.calls[branch] += 1
        key = branch, self.calls[branch]
        self.now[key] = self.before.pop(key) if key in self.before else new()
        return self.now[key]


class BlockCache:
    """Keeps a state for each generation and branch of guidance, and tries each kind of call once.

    Define `new_state` and `using`, and return `around(forward)` from the stage's `compile`.
    """

    def __init__(self, name: str, pipeline: Any, target: Target) -> None:
        self.name, self.model = name, target.module
        self.skippable: Sequence[nn.Module] = ()
        """The layers that it may skip."""
        self.warm_up_steps = 1
        """How many steps it computes before it skips one, even if nothing changes."""
        self.lock = target.lock
        """Held during a call, while the layers have that call's state."""
        self._pipeline = pipeline
        self._read_timestep = timestep_reader(self.model)
        self._tried: set[object] = set()

    def new_state(self) -> Any:
        """What the cache remembers before its first call."""
        raise NotImplementedError

    def using(self, state: Any, step: Step) -> AbstractContextManager[object]:
        """Hand `state` to the layers for one call."""
        raise NotImplementedError

    def branch_name(self) -> object:
        """Calls of one name, kind and shape are told apart by their order within a step."""
        return None

    def is_on(self) -> bool:
        """A library may let its user switch the cache off again."""
        return True

    def check_call(self, call: Call) -> None:
        """Refuse a kind of call before it is tried."""

    def refusal(self, reason: str) -> Unsupported:
        return refusal(self.name, reason)

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        enter, leave = torch.compiler.disable(self._enter), torch.compiler.disable(ExitStack.close)

        @functools.wraps(forward, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            stack = enter(forward, args, kwargs)
            try:
                return forward(*args, **kwargs)
            finally:
                leave(stack)

        return call

    def _enter(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> ExitStack:
        call, stack = Call(args, kwargs), ExitStack()
        if not self.is_on():
            return stack
        generation = current_generation(self._pipeline, self._read_timestep(call))
        if generation.schedule.index is None and not is_outside_generations():
            raise self.refusal(f"cannot tell which step a call of {self._model_name} belongs to")
        step = _step_of(generation.schedule)
        if (kind := kind_of(call)) not in self._tried and not is_outside_generations():
            self._try(forward, call, step)
            self._tried.add(kind)
        branches = generation.state.setdefault(self, _Branches())
        branches.move_to(generation.schedule)
        state = branches.state_of((self.branch_name(), kind, shapes_in(call)), self.new_state)
        stack.enter_context(self.using(state, step))
        return stack

    def _try(self, forward: Callable[..., Any], call: Call, step: Step) -> None:
        self.check_call(call)
        state = self.new_state()

        def run(number: int, call: Call) -> Any:
            with self.using(state, step._replace(number=number, total=_TRIAL_STEPS, is_trial=True)):
                return forward(*call.args, **call.kwargs)

        if fault := find_fault(run, call, self.skippable, self.warm_up_steps):
            raise self.refusal(f"{fault.verb} {self._model_name}: {fault.detail}") from fault.cause

    @property
    def _model_name(self) -> str:
        return type(self.model).__name__


def _step_of(schedule: Schedule) -> Step:
    total = len(schedule.timesteps)
    number = min(schedule.index or 0, total - 1)
    sigma = schedule.sigmas[number] if number < len(schedule.sigmas) else None
    return Step(number, total, schedule.timesteps[number], sigma)
