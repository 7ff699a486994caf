"""Time a callable at a steady state, and check that the figure can be believed."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import NamedTuple

import torch

from ..errors import BenchError
from ..models.tensors import synchronize
from ..models.torch_private import compiler_activity
from ..results.model import Timer, Timing
from ..results.stats import SMALLEST_RANK_INTERVAL, median_estimate
from .do_bench import UNTIMED_CALLS, DoBench, load_do_bench
from .telemetry import Load, Telemetry

Work = Callable[[], object]

TIGHT = 0.005
"""Sampling stops once the interval's half-width is this share of the median."""
SAMPLING_BUDGET_S = 5.0
MOST_SAMPLES = 1000
FEWEST_GENERATIONS = 3
TIMER_DISAGREEMENT = 0.10

# A GPU at its power cap needs about a second of load before its clock has come down.
_SHORTEST_WARM_UP_S = {"cuda": 1.5, "cpu": 0.2}
_LONGEST_WARM_UP_S = {"cuda": 6.0, "cpu": 1.0}
_SETTLED = 0.01
_LAP_S = 0.25
_START_UP_FACTOR = 1.5
_CROSS_CHECK_S = 0.75
_POWER_S = 1.5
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
    ) -> None:
        """`prepare` is told how many calls are about to be made, before the clock starts."""
        self._device = device
        self._clock = clock
        self._prepare = prepare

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

    def warm_up(self, work: Work) -> list[Lap]:
        """Keep the device under load until two laps in a row agree."""
        kind = self._device.type
        if kind == "cuda":
            load_do_bench()
        laps = [self.lap(work)]
        while True:
            laps.append(self.lap(work, self._calls_per_lap(laps[-1].per_call_s)))
            elapsed = sum(lap.seconds for lap in laps)
            settled = abs(laps[-1].per_call_s / laps[-2].per_call_s - 1) <= _SETTLED
            # do_bench goes on warming the card before its first sample.
            still_to_come = UNTIMED_CALLS * laps[-1].per_call_s if kind == "cuda" else 0
            is_over = elapsed + still_to_come >= _LONGEST_WARM_UP_S[kind]
            if is_over or (settled and elapsed >= _SHORTEST_WARM_UP_S[kind]):
                return laps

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
        calls = math.ceil(_LAP_S / 10 / per_call_s) if self._device.type == "cuda" else 1

        def draw(samples: int) -> list[float]:
            return [self.lap(work, calls).per_call_s * 1000 for _ in range(samples)]

        return self._sample(draw, "wall", per_call_s * calls, count)

    def time_generations(
        self,
        work: Work,
        count: int | None,
        most: int | None,
        around: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> Timing:
        """One at a time: generations are too dear for batches, or for do_bench's spare calls."""
        most = count or most or MOST_SAMPLES
        fewest, samples = count or min(most, FEWEST_GENERATIONS), list[float]()
        while len(samples) < fewest or (len(samples) < most and not _is_enough(samples)):
            with around():
                samples.append(self.lap(work).seconds * 1000)
        return timing_of(samples, "wall")

    def _back_to_back_ms(self, work: Work, per_call_s: float, seconds: float) -> float:
        """What a call costs as a pipeline makes it: no cache flush, and every stream included."""
        calls = self._calls_per_lap(per_call_s)
        laps = max(1, round(seconds / (calls * per_call_s)))
        return median(self.lap(work, calls).per_call_s for _ in range(laps)) * 1000

    def _calls_per_lap(self, per_call_s: float) -> int:
        # On a GPU the queue starts empty, which costs a lone call its launch time.
        on_gpu = self._device.type == "cuda"
        return max(2 if on_gpu else 1, math.ceil((_LAP_S if on_gpu else _LAP_S / 5) / per_call_s))

    @staticmethod
    def _sample(
        draw: Callable[[int], list[float]],
        timer: Timer,
        per_call_s: float,
        count: int | None,
    ) -> Timing:
        if count:
            return timing_of(draw(count), timer)
        # Half a second's worth or 20 calls, whichever is more, unless calls are too slow for that.
        affordable = max(SMALLEST_RANK_INTERVAL, int(SAMPLING_BUDGET_S / per_call_s))
        batch = min(max(20, int(0.5 / per_call_s)), affordable, MOST_SAMPLES // 4)
        samples = draw(batch)
        most = min(MOST_SAMPLES, affordable)
        while len(samples) < most and not _is_enough(samples):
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


def _is_enough(samples_ms: list[float]) -> bool:
    spent = sum(samples_ms) / 1000 >= SAMPLING_BUDGET_S
    return spent or median_estimate(samples_ms).relative_half_width <= TIGHT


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
