"""Time a callable at a steady state, and check that the figure can be believed."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import NamedTuple

import torch

from ..errors import BenchError
from ..models.tensors import synchronize
from ..models.torch_private import compiler_activity
from ..results.figures import Timer, Timing
from ..results.stats import SMALLEST_RANK_INTERVAL, median_estimate
from .do_bench import UNTIMED_CALLS, DoBench, load_do_bench
from .telemetry import Load, Telemetry

Work = Callable[[], object]

TIGHT = 0.005
"""Sampling stops once the interval's half-width is this share of the median."""
SAMPLING_BUDGET_S = 5.0
MOST_SAMPLES = 1000
TIMER_DISAGREEMENT = 0.10

# A GPU at its power cap needs about a second of load before its clock has come down.
_SHORTEST_WARM_UP_S = {"cuda": 1.5, "cpu": 0.2}
_LONGEST_WARM_UP_S = {"cuda": 3.0, "cpu": 1.0}
_PACE_S = {"cuda": 1.5, "cpu": 1.0}
_SETTLED = 0.01
_LAP_S = {"cuda": 0.1, "cpu": 0.05}
_BATCH_S = 0.025
_SLOW_CALL_S = 0.25
_START_UP_FACTOR = 1.5
_CROSS_CHECK_S = 0.3
_POWER_S = 1.0
_GENERATIONS_WITHIN = 0.02
_SHORTEST_GENERATIONS_S = 3.0
_LONGEST_GENERATIONS_S = {"cuda": 20.0, "cpu": 5.0}
# CUDA graphs run normally on the first call, record on the second and replay from the third.
_FEWEST_FIRST_CALLS = 3
_MOST_FIRST_CALLS = 20


class Lap(NamedTuple):
    """Back-to-back calls between two synchronisations."""

    seconds: float
    calls: int

    @property
    def per_call_s(self) -> float:
        return self.seconds / self.calls


def start_up_s(laps: Iterable[Lap], steady_s: float) -> float:
    """The time that clearly slow laps took beyond running at full speed."""
    slow = (lap for lap in laps if lap.per_call_s > _START_UP_FACTOR * steady_s)
    return sum(lap.seconds - lap.calls * steady_s for lap in slow)


@dataclass
class CheckedTiming:
    timing: Timing
    load: Load = field(default_factory=Load)
    warnings: list[str] = field(default_factory=list)


class Stopwatch:
    def __init__(
        self,
        device: torch.device,
        clock: Callable[[], float] = time.perf_counter,
        prepare: Callable[[int], None] = lambda _: None,
        budget_s: float = SAMPLING_BUDGET_S,
    ) -> None:
        """`prepare` is told how many calls are about to be made, before the clock starts."""
        self._device = device
        self._clock = clock
        self._prepare = prepare
        self._budget_s = budget_s

    def lap(self, work: Work, calls: int = 1) -> Lap:
        self._prepare(calls)
        synchronize(self._device)
        start = self._clock()
        for _ in range(calls):
            work()
        synchronize(self._device)
        return Lap(self._clock() - start, calls)

    def call_until_compiled(self, work: Work) -> list[Lap]:
        laps: list[Lap] = []
        compiled = True
        while len(laps) < _FEWEST_FIRST_CALLS or (compiled and len(laps) < _MOST_FIRST_CALLS):
            before = compiler_activity()
            laps.append(self.lap(work))
            compiled = compiler_activity() != before
        return laps

    def warm_up(self, work: Work, is_under_load: bool = False) -> list[Lap]:
        """Keep the device under load until two laps in a row agree."""
        kind = self._device.type
        if kind == "cuda":
            load_do_bench()
        shortest_s, longest_s = _SHORTEST_WARM_UP_S[kind], _LONGEST_WARM_UP_S[kind]
        if is_under_load:
            shortest_s, longest_s = 0, min(shortest_s / 2, longest_s)
        laps = [self.lap(work)]
        while True:
            laps.append(self.lap(work, self._calls_per_lap(laps[-1].per_call_s)))
            elapsed = sum(lap.seconds for lap in laps)
            if kind == "cuda":  # do_bench goes on warming the card before its first sample
                elapsed += UNTIMED_CALLS * laps[-1].per_call_s
            settled = abs(laps[-1].per_call_s / laps[-2].per_call_s - 1) <= _SETTLED
            if elapsed >= longest_s or (settled and elapsed >= shortest_s):
                return laps

    def pace_ms(self, work: Work) -> float:
        """A call's time late in a fixed stretch of load. It is only to compare with its like."""
        laps = [self.lap(work)]
        while sum(lap.seconds for lap in laps) < _PACE_S[self._device.type]:
            laps.append(self.lap(work, self._calls_per_lap(laps[-1].per_call_s)))
        return median(lap.per_call_s for lap in laps[len(laps) // 2 :]) * 1000

    def time_checked(
        self,
        name: str,
        work: Work,
        per_call_s: float,
        samples: int | None,
        telemetry: Telemetry | None = None,
    ) -> CheckedTiming:
        """With `telemetry`, the cross-check runs longer, and reads clock and power as it does."""
        timing = self.time_calls(work, per_call_s, samples)
        if timing.timer == "wall":
            return CheckedTiming(timing)
        with telemetry.watching() if telemetry else nullcontext(Load()) as load:
            seconds = _POWER_S if telemetry else _CROSS_CHECK_S
            wall_ms = self._back_to_back_ms(work, per_call_s, seconds)
        warnings = []
        found = f"{name} takes {timing.median_ms:.4g} ms by do_bench, {wall_ms:.4g} ms by the clock"
        if wall_ms > timing.median_ms * (1 + TIMER_DISAGREEMENT):
            warnings.append(
                f"{found}. Events miss other streams and launch overhead, so the clock is reported"
            )
            timing = self.time_by_wall(work, wall_ms / 1000, samples)
        elif timing.median_ms > wall_ms * (1 + TIMER_DISAGREEMENT):
            warnings.append(
                f"{found}. do_bench empties the L2 cache before each call; or the call waits for "
                "a CPU whose speed varies"
            )
        timing.wall_ms = wall_ms
        return CheckedTiming(timing, load, warnings)

    def time_calls(self, work: Work, per_call_s: float, count: int | None) -> Timing:
        """`do_bench` on a GPU, and the wall clock on a CPU. `per_call_s` is a first estimate."""
        if self._device.type == "cuda":
            draw = DoBench(work, per_call_s, self._prepare)
            return self._sample(draw, "do_bench", per_call_s, count)
        return self.time_by_wall(work, per_call_s, count)

    def time_by_wall(self, work: Work, per_call_s: float, count: int | None) -> Timing:
        # On a GPU, back to back like do_bench's calls: a wait after each would add its latency.
        calls = math.ceil(_BATCH_S / per_call_s) if self._device.type == "cuda" else 1

        def draw(samples: int) -> list[float]:
            return [self.lap(work, calls).per_call_s * 1000 for _ in range(samples)]

        return self._sample(draw, "wall", per_call_s * calls, count)

    def _back_to_back_ms(self, work: Work, per_call_s: float, seconds: float) -> float:
        """What a call costs as a pipeline makes it: no cache flush, and every stream included."""
        calls = self._calls_per_lap(per_call_s)
        laps = max(1, round(seconds / (calls * per_call_s)))
        return median(self.lap(work, calls).per_call_s for _ in range(laps)) * 1000

    def _calls_per_lap(self, per_call_s: float) -> int:
        # On a GPU the queue starts empty, which costs a lone short call its launch time.
        fewest = 2 if self._device.type == "cuda" and per_call_s < _SLOW_CALL_S else 1
        return max(fewest, math.ceil(_LAP_S[self._device.type] / per_call_s))

    def _sample(
        self,
        draw: Callable[[int], list[float]],
        timer: Timer,
        per_call_s: float,
        count: int | None,
    ) -> Timing:
        if count:
            return timing_of(draw(count), timer)
        # Half a second's worth or 20 calls, whichever is more, unless calls are too slow for that.
        affordable = max(SMALLEST_RANK_INTERVAL, int(self._budget_s / per_call_s))
        batch = min(max(20, int(0.5 / per_call_s)), affordable, MOST_SAMPLES // 4)
        samples = draw(batch)
        most = min(MOST_SAMPLES, affordable)
        while (
            len(samples) < most
            and sum(samples) / 1000 < self._budget_s
            and median_estimate(samples).relative_half_width > TIGHT
        ):
            samples += draw(min(batch, MOST_SAMPLES - len(samples)))
        return timing_of(samples, timer)


@contextmanager
def nothing_compiles(what: str) -> Iterator[None]:
    before = compiler_activity()
    yield
    if compiler_activity() != before:
        raise BenchError(
            f"Dynamo compiled again while {what} was being timed, so its time means nothing; "
            "a row's diagnosis, or TORCH_LOGS=recompiles, gives the cause"
        )


def time_generations(
    draw_ms: Callable[[], float], device: torch.device, count: int | None, most: int | None
) -> Timing:
    """One at a time: generations are too dear for batches, or for do_bench's spare calls."""

    def is_enough() -> bool:
        width, spent_s = median_estimate(samples).relative_half_width, sum(samples) / 1000
        if spent_s >= _SHORTEST_GENERATIONS_S and width <= _GENERATIONS_WITHIN:
            return True
        # Two short ones can agree by luck.
        is_over = width <= TIGHT or spent_s >= _LONGEST_GENERATIONS_S[device.type]
        return is_over and len(samples) > 2

    samples = [draw_ms() for _ in range(count or 2)]
    while len(samples) < (count or most or MOST_SAMPLES) and not is_enough():
        samples.append(draw_ms())
    return timing_of(samples, "wall")


def timing_of(samples_ms: list[float], timer: Timer) -> Timing:
    samples_ms = [float(f"{sample:.7g}") for sample in samples_ms]
    estimate = median_estimate(samples_ms)
    return Timing(
        median_ms=estimate.value,
        ci95_ms=estimate.interval,
        samples_ms=samples_ms,
        timer=timer,
        mean_ms=fmean(samples_ms),
    )
