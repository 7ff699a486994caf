"""Time a warmed-up callable, and check that the figure can be believed."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

from ..errors import BenchError
from ..models.torch_private import compiler_activity
from ..results.model import Timing
from .telemetry import Load, Telemetry
from .timing import Lap, Stopwatch, Work

TIMER_DISAGREEMENT = 0.10
_CROSS_CHECK_LAPS = 3
_POWER_LAPS = 6


@dataclass
class CheckedTiming:
    timing: Timing
    load: Load = field(default_factory=Load)
    warnings: list[str] = field(default_factory=list)


def time_checked(
    name: str,
    work: Work,
    stopwatch: Stopwatch,
    steady: Lap,
    samples: int | None,
    telemetry: Telemetry | None = None,
) -> CheckedTiming:
    """With `telemetry`, the cross-check runs longer, and reads clock and power as it does."""
    timing = stopwatch.time_calls(work, steady.per_call_s, samples)
    if timing.timer == "wall":
        return CheckedTiming(timing)
    laps = _POWER_LAPS if telemetry else _CROSS_CHECK_LAPS
    with telemetry.watching() if telemetry else nullcontext(Load()) as load:
        wall_ms = stopwatch.back_to_back_ms(work, steady.per_call_s, laps)
    warnings = []
    found = f"{name} takes {timing.median_ms:.4g} ms by do_bench, {wall_ms:.4g} ms by the clock"
    if wall_ms > timing.median_ms * (1 + TIMER_DISAGREEMENT):
        warnings.append(
            f"{found}. Events miss other streams and launch overhead, so the clock is reported"
        )
        timing = stopwatch.time_by_wall(work, wall_ms / 1000, samples)
    elif timing.median_ms > wall_ms * (1 + TIMER_DISAGREEMENT):
        warnings.append(
            f"{found}. do_bench empties the L2 cache before each call; or the call waits for a "
            "CPU whose speed varies"
        )
    timing.wall_ms = wall_ms
    return CheckedTiming(timing, load, warnings)


@contextmanager
def nothing_compiles(what: str) -> Iterator[None]:
    before = compiler_activity()
    yield
    if compiler_activity() != before:
        raise BenchError(
            f"Dynamo compiled again while {what} was being timed, so its time means nothing; "
            "a row's diagnosis, or TORCH_LOGS=recompiles, gives the cause"
        )
