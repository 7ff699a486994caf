"""Tell one generation from another, for a stage that keeps state between steps."""

import functools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch

from ..core.contract.backend import Call
from ..core.errors import Unsupported
from ..core.models.call_lock import let_other_threads_call
from ..core.models.callers import is_pipeline, method_frames, pipeline_call
from ..core.models.capture import is_outside_generations, outside_generations
from .schedule import Schedule, timestep_reader

__all__ = [
    "Generation",
    "at_each_generation",
    "current_generation",
    "outside_generations",
    "pipeline_call",
    "require_schedule",
]

_LOCAL = "<generation>"
_POLL_S = 0.005
_SHARED_SCHEDULER = (
    "two threads are generating with one scheduler, so their steps cannot be told apart; "
    "give each a copy.copy of the pipeline, with a scheduler of its own"
)

_own_loops = threading.local()
_latest_by_scheduler: WeakValueDictionary[int, "Generation"] = WeakValueDictionary()
_turns_by_pipeline: WeakValueDictionary[int, "_Turns"] = WeakValueDictionary()


def require_schedule(pipeline: Any) -> None:
    if not hasattr(getattr(pipeline, "scheduler", None), "timesteps"):
        raise Unsupported("a cache needs a pipeline with a scheduler, to see a generation begin")


class Generation:
    """One pass of one thread over a scheduler's timesteps."""

    def __init__(self, scheduler: Any) -> None:
        self.schedule, self.thread = Schedule(scheduler), threading.get_ident()
        self.state: WeakKeyDictionary[object, Any] = WeakKeyDictionary()
        """By cache, what it remembers. It is freed with the pipeline's call."""
        self.has_lost_scheduler = False

    def is_running(self) -> bool:
        """Whether its pipeline's method is under way. It may have raised, and told nobody."""
        frames = method_frames(sys._current_frames().get(self.thread))
        return any(frame.f_locals.get(_LOCAL) is self for frame in frames)


def current_generation(default: Any, timestep: Any) -> Generation:
    """The one that a call with this `timestep` is part of, with its schedule at that step.

    `default` is the optimized pipeline. The schedule has no index if the step cannot be told.
    """
    if is_outside_generations():
        return Generation(default.scheduler)
    pipeline, frame = _generating_frame(default)
    if frame and frame.f_code.co_name == "__call__":
        generation: Generation | None = frame.f_locals.get(_LOCAL)
        if generation and generation.has_lost_scheduler:
            raise Unsupported(_SHARED_SCHEDULER)
        if not generation or generation.schedule.source is not pipeline.scheduler.timesteps:
            generation = _begin(pipeline.scheduler)
        generation.schedule.advance(timestep)
    else:
        generation = _in_own_loop(pipeline, timestep)
    if frame:  # kept among its locals, the generation ends with the call, however that ends
        frame.f_locals[_LOCAL] = generation
    return generation


def at_each_generation(
    pipeline: Any, begin: Callable[[int], None], forward: Callable[..., Any]
) -> Callable[..., Any]:
    """`forward`, with `begin(steps)` before its first call in each generation.

    `forward` has one state for all, so generations take turns.
    """
    turns = _turns_by_pipeline.setdefault(id(pipeline), _Turns(pipeline))
    denoiser = getattr(pipeline, "transformer", None) or getattr(pipeline, "unet", None)
    read_timestep = timestep_reader(denoiser)
    latest = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def notice(args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal latest
        generation = current_generation(pipeline, read_timestep(Call(args, kwargs)))
        turns.take(generation)
        if generation is not latest:
            begin(len(generation.schedule.source))
            latest = generation

    @functools.wraps(forward, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        notice(args, kwargs)
        return forward(*args, **kwargs)

    return call


class _Turns:
    """One for all of a pipeline's targets, or two generations could each wait for the other's."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline  # so that no other gets its id
        self._owner: Generation | None = None
        self._waiting: deque[Generation] = deque()
        self._served: WeakSet[Generation] = WeakSet()

    def take(self, generation: Generation) -> None:
        """Nobody waits for a loop outside a pipeline, since it may never come back."""
        if generation is self._owner:
            return
        if generation in self._served:
            raise Unsupported(
                "another generation has used this cache since this one's last step, and it has "
                "one state for both; run them one after the other"
            )
        owner = self._owner
        is_within_owner = owner and owner.thread == generation.thread and owner.is_running()
        self._waiting.append(generation)
        try:
            while not is_within_owner and not self._is_free_for(generation):
                let_other_threads_call(_POLL_S)
            self._owner = generation
        finally:
            self._waiting.remove(generation)
        self._served.add(generation)

    def _is_free_for(self, generation: Generation) -> bool:
        return self._waiting[0] is generation and not (self._owner and self._owner.is_running())


def _begin(scheduler: Any) -> Generation:
    generation, other = Generation(scheduler), _latest_by_scheduler.get(id(scheduler))
    if other and other.thread != generation.thread:
        other.has_lost_scheduler = True
        if other.is_running():
            raise Unsupported(_SHARED_SCHEDULER)
    _latest_by_scheduler[id(scheduler)] = generation
    return generation


def _in_own_loop(pipeline: Any, timestep: Any) -> Generation:
    """Only the timesteps show where such a loop begins, so each call must have the next of them."""
    scheduler = pipeline.scheduler
    loops: dict[int, Generation] = vars(_own_loops)  # type: ignore[assignment]
    generation = before = loops.get(id(scheduler))
    if not generation or generation.schedule.source is not scheduler.timesteps:
        for key in [key for key, each in loops.items() if each.schedule.is_finished]:
            del loops[key]
        generation = loops[id(scheduler)] = _begin(scheduler)
    if not is_pipeline(pipeline):  # a workload's holder of modules, which only the harness runs
        generation.schedule.advance(timestep)
        return generation
    if not generation.schedule.advance_in_order(timestep):
        del loops[id(scheduler)]
        raise Unsupported(
            "under a cache or sparse attention, a loop of your own must call set_timesteps on the "
            "pipeline's scheduler before each generation, and then give the denoiser those "
            "timesteps in order"
        )
    was_cut_off = before and before.has_lost_scheduler and not before.schedule.is_finished
    if was_cut_off and (generation is before or generation.schedule.index):
        del loops[id(scheduler)]
        raise Unsupported(_SHARED_SCHEDULER)
    return generation


def _generating_frame(default: Any) -> tuple[Any, FrameType | None]:
    """The calling pipeline with its `__call__` or, failing that, its innermost method."""
    frames = _pipeline_frames()
    pipeline, innermost = next(frames, (default, None))
    if innermost and innermost.f_code.co_name != "__call__":
        for each, frame in frames:
            if each is pipeline and frame.f_code.co_name == "__call__":
                return pipeline, frame
    return pipeline, innermost


def _pipeline_frames() -> Iterator[tuple[Any, FrameType]]:
    for frame in method_frames(sys._getframe(1)):
        if is_pipeline(caller := frame.f_locals.get("self")):
            yield caller, frame
