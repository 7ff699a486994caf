"""Find the pipeline that is calling a denoiser. It may be another that shares the denoiser."""

import re
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

_SAMPLING = re.compile(r"use_\w+_(sigmas|lambdas)|stochastic_sampling")


class PipelineCall(NamedTuple):
    pipeline: Any
    variables: Mapping[str, Any]
    """Its arguments, once it has applied its defaults, its `strength` and any `sigmas`."""


class Steps(NamedTuple):
    run: int
    scheduled: int
    """More than are run where a `strength` leaves out the first ones."""
    scheduler: str
    """Its class, and what else decides the levels of noise that the steps have."""
    is_in_a_pipeline: bool
    """False in a loop of the user's own, or for a call of the denoiser alone."""


def pipeline_call() -> PipelineCall | None:
    """The innermost one that is under way in this thread."""
    for frame in method_frames(sys._getframe(1)):
        if frame.f_code.co_name != "__call__":
            continue
        names = frame.f_locals
        if "block_state" in names and is_pipeline(names.get("components")):  # a modular block
            return PipelineCall(names["components"], vars(names["block_state"]))
        if is_pipeline(names.get("self")):
            return PipelineCall(names["self"], names)
    return None


def steps_under_way(optimized: Any) -> Steps | None:
    """Call it from within the denoiser's call. None if nothing has set a number of steps."""
    call = pipeline_call()
    scheduler = getattr(call.pipeline if call else optimized, "scheduler", None)
    scheduled = getattr(scheduler, "num_inference_steps", None)
    asked = call.variables.get("num_inference_steps") if call else None
    run = asked if isinstance(asked, int) else scheduled
    if not run:
        return None
    config = getattr(scheduler, "config", {})
    traits = sorted(k for k, on in config.items() if on is True and _SAMPLING.fullmatch(k))
    traits += ["sde"] if str(config.get("algorithm_type")).startswith("sde") else []
    traits += [f"the end of {scheduled} steps"] if scheduled and run < scheduled else []
    return Steps(run, scheduled or run, ", ".join([type(scheduler).__name__, *traits]), bool(call))


def method_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From the inside out. Reading a frame's locals is slow, and its code tells which to read."""
    while frame:
        if frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "self":
            yield frame
        frame = frame.f_back


def is_pipeline(value: Any) -> bool:
    return hasattr(type(value), "components") and hasattr(value, "scheduler")
