"""Tell one generation from the next, for a stage that keeps state between steps."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from ..core.errors import Unsupported

_is_outside = ContextVar("is_outside", default=False)


def require_schedule(pipeline: Any) -> None:
    if not hasattr(getattr(pipeline, "scheduler", None), "timesteps"):
        raise Unsupported("a cache needs a pipeline with a scheduler, to see a generation begin")


def calling_pipeline(default: Any) -> Any:
    """The one whose call is under way. `from_pipe` makes others that share the same denoiser."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "__call__" else None
        if hasattr(type(caller), "components") and hasattr(caller, "scheduler"):
            return caller
    return default


@contextmanager
def outside_generations() -> Iterator[None]:
    """Each call in here begins a generation, so that no cache skips it, or builds on it later."""
    token = _is_outside.set(True)
    try:
        yield
    finally:
        _is_outside.reset(token)


def at_each_generation(
    pipeline: Any, begin: Callable[[int], None], forward: Callable[..., Any]
) -> Callable[..., Any]:
    """`forward`, with `begin(steps)` before its first call in each generation.

    A pipeline makes its timesteps anew each time, so this holds after one that was interrupted too.
    """
    latest = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def notice() -> None:
        nonlocal latest
        timesteps, is_outside = calling_pipeline(pipeline).scheduler.timesteps, _is_outside.get()
        if is_outside or timesteps is not latest:
            latest = None if is_outside else timesteps
            begin(len(timesteps))

    @functools.wraps(forward, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        notice()
        return forward(*args, **kwargs)

    return call
