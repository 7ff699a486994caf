"""Find the pipeline that is calling a denoiser. It may be another that shares the denoiser."""

import functools
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

_SAMPLING = re.compile(
    r"use_\w+_(sigmas|lambdas)|stochastic_sampling|\w*shift\w*|\w*beta\w*|sigma_(min|max|schedule)"
    r"|timestep_spacing|prediction_type|algorithm_type|solver_order"
)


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
    traits = sorted(_settings_of(scheduler))
    traits += [f"the end of {scheduled} steps"] if scheduled and run < scheduled else []
    return Steps(run, scheduled or run, ", ".join([type(scheduler).__name__, *traits]), bool(call))


def _settings_of(scheduler: Any) -> Iterator[str]:
    """Only those that differ from the defaults, since releases of diffusers add settings."""
    config = getattr(scheduler, "config", {})
    for name, default in _sampling_defaults(scheduler.__class__).items():
        value = config.get(name, default)
        if isinstance(value, bool | int | float | str) and value != default:
            text = f"{value:g}" if type(value) is float else value
            yield name if value is True else f"{name}={text}"


@functools.cache
def _sampling_defaults(kind: Any) -> dict[str, Any]:
    """Its parents' too, since a subclass may pass them on as `**kwargs`."""
    signatures = (inspect.signature(each.__init__) for each in reversed(kind.__mro__))
    parameters = (each for signature in signatures for each in signature.parameters.values())
    return {each.name: each.default for each in parameters if _SAMPLING.fullmatch(each.name)}


def method_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From the inside out. Reading a frame's locals is slow, and its code tells which to read."""
    while frame:
        if frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "self":
            yield frame
        frame = frame.f_back


def is_pipeline(value: Any) -> bool:
    return hasattr(type(value), "components") and hasattr(value, "scheduler")
