"""How many denoising steps the generation has that is under way."""

import inspect
from typing import Any, NamedTuple


class Steps(NamedTuple):
    run: int
    scheduled: int
    """More than are run where a `strength` leaves out the first ones."""
    is_in_a_pipeline: bool
    """False in a loop of the user's own, or for a call of the denoiser alone."""


def steps_under_way(pipeline: Any) -> Steps | None:
    """Call it from within the denoiser's call. None if nothing has set a number of steps.

    The number is read from the caller, which may be another pipeline that shares the denoiser. By
    then it has applied its default, its `strength` and any `sigmas` or `timesteps`.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name != "__call__":
            continue
        names = frame.f_locals
        if "block_state" in names:  # a block of a modular pipeline
            caller = names.get("components")
            run = getattr(names["block_state"], "num_inference_steps", None)
        else:
            caller, run = names.get("self"), names.get("num_inference_steps")
        if hasattr(type(caller), "components"):
            scheduled = _scheduled(caller)
            if run := run if isinstance(run, int) else scheduled:
                return Steps(run, scheduled or run, is_in_a_pipeline=True)
    scheduled = _scheduled(pipeline)
    return Steps(scheduled, scheduled, is_in_a_pipeline=False) if scheduled else None


def _scheduled(pipeline: Any) -> int | None:
    return getattr(getattr(pipeline, "scheduler", None), "num_inference_steps", None)
