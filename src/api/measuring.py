"""Time any callable by the harness's method."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.errors import ConfigError
from ..core.results.figures import Timing

if TYPE_CHECKING:
    import torch


@dataclass(kw_only=True)
class CallTiming(Timing):
    start_up_s: float
    """What the first calls took beyond their steady time: lazy compilation, mostly."""
    warnings: list[str]


def measure(
    function: Callable[[], object],
    *,
    device: str | torch.device | None = None,
    samples: int | None = None,
) -> CallTiming:
    """Warm `function` up to a steady state and time it, in this process and without gradients.

    `device` is where it works: by default the current GPU if the process uses one, else the CPU.
    """
    from contextlib import nullcontext

    import torch

    from ..core.worker.timing import Stopwatch, nothing_compiles, start_up_s

    if samples is not None and samples < 2:
        raise ConfigError(f"samples must be at least 2 to give an interval, got {samples}")
    given = _checked(device) if device else None
    with torch.no_grad():
        # The first call may be what starts CUDA, so the device is chosen after it.
        first = Stopwatch(torch.device("cpu")).lap(function)
        place = given or torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
        with torch.cuda.device(place) if place.type == "cuda" else nullcontext():
            stopwatch = Stopwatch(place)
            laps = stopwatch.warm_up(function)
            with nothing_compiles("the function"):
                per_call_s = laps[-1].per_call_s
                checked = stopwatch.time_checked("the function", function, per_call_s, samples)
    timing = checked.timing
    steady_s = max(timing.median_ms, timing.wall_ms or 0) / 1000
    return CallTiming(
        **vars(timing), start_up_s=start_up_s([first, *laps], steady_s), warnings=checked.warnings
    )


def _checked(device: str | torch.device) -> torch.device:
    import torch

    try:
        place = torch.device(device)
    except (RuntimeError, TypeError):
        place = None
    if place is None or place.type not in ("cpu", "cuda"):
        raise ConfigError(f"device must be cpu or cuda, got {device}")
    if place.type == "cuda" and (place.index or 0) >= torch.cuda.device_count():
        raise ConfigError(f"torch finds no GPU at {place}")
    return place
