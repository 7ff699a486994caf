"""`cache:extrapolate`, which skips whole calls of the denoiser. This file imports no torch."""

import math
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from ... import BackendOptions, BackendSpec, Unsupported

COMPUTED, SKIPPED = "x", "-"

Method = Literal["linear", "hold"]
MIXED_OUTPUTS = 3

_USUAL_KEEP = 0.5
_EARLY_NEED, _EARLY_DECAY = 2, 12
_LAST_GAP_SAVED = 0.7


@dataclass(frozen=True, kw_only=True)
class ExtrapolateOptions(BackendOptions):
    keep: float | None = None
    """The share of the steps that run: half, unless there is a schedule."""
    schedule: str | None = None
    """One letter for each step, such as `xx-x--x-`. `tune` chooses it for a model."""
    method: Method = "linear"
    weights: list[list[float]] | None = None
    """For each step, the weights of the latest computed outputs in its own. `tune` fits them."""

    def __post_init__(self) -> None:
        if self.keep is not None and not 0 < self.keep <= 1:
            raise ValueError(f"keep must be above 0 and at most 1, got {self.keep}")
        if self.weights is not None and not _weights_match(self.weights, self.schedule or ""):
            raise ValueError("weights belong to the schedule that tune chose with them")
        if (schedule := self.schedule) is None:
            return
        if not re.fullmatch(f"{COMPUTED}[{COMPUTED}{SKIPPED}]*", schedule):
            raise ValueError(
                f"schedule needs an {COMPUTED} for each step that runs, the first one included, "
                f"and a {SKIPPED} for each that is skipped; got {schedule!r}"
            )
        count, steps = schedule.count(COMPUTED), len(schedule)
        if self.keep and count != self.count_of(steps):
            raise ValueError(
                f"schedule runs {count} of {steps} steps, so keep must be {count / steps:.3g}; "
                "for another share, give keep alone"
            )

    def count_of(self, steps: int) -> int:
        return max(1, round((self.keep or _USUAL_KEEP) * steps))

    def skips_any_of(self, steps: int) -> bool:
        return SKIPPED in self.schedule if self.schedule else self.count_of(steps) < steps

    def schedule_for(self, steps: int) -> str:
        if self.schedule is None:
            return usual_schedule(steps, self.count_of(steps))
        if len(self.schedule) != steps:
            raise Unsupported(
                f"cache:extrapolate has a schedule for {len(self.schedule)} steps, and this "
                f"generation runs {steps}; run that many, tune again, or apply it by name "
                "with keep alone"
            )
        return self.schedule


def latest_computed(schedule: str, position: int) -> list[int]:
    """The positions whose outputs a step mixes: its own too, if it is computed."""
    return [n for n in range(position + 1) if schedule[n] == COMPUTED][-MIXED_OUTPUTS:]


def _weights_match(weights: list[list[float]], schedule: str) -> bool:
    return len(weights) == len(schedule) and all(
        len(row) in (0, len(latest_computed(schedule, n))) and all(map(math.isfinite, row))
        for n, row in enumerate(weights)
    )


def usual_schedule(steps: int, count: int) -> str:
    """Closer at the start, where large models change fastest, and even from there on."""
    needs = [1 + _EARLY_NEED * math.exp(-_EARLY_DECAY * n / steps) for n in range(steps)]
    return spread_by(needs, count)


def spread_by(needs: Sequence[float], count: int) -> str:
    """A schedule that runs `count` steps, more closely where their `needs` are higher."""
    ends = [0, *accumulate(needs)]
    # The last step's error reaches the picture as it is, so less is guessed after the last run.
    gap = ends[-1] / (count - _LAST_GAP_SAVED)
    computed, last = [], -1
    for number in range(count):
        wanted = bisect_right(ends, number * gap) - 1
        last = min(max(wanted, last + 1), len(needs) - count + number)
        computed.append(last)
    return "".join(COMPUTED if step in computed else SKIPPED for step in range(len(needs)))


EXTRAPOLATE = BackendSpec(
    "cache:extrapolate",
    f"{__name__}.stage:Extrapolate",
    description="skips whole steps of any pipeline, by extrapolation",
    kind="cache",
    wraps_calls=True,
    calibrated=("schedule", "method", "weights"),
    options=ExtrapolateOptions,
    compile_cost=0,
    strengths=[{"keep": keep} for keep in (0.8, 0.7, 0.6, 0.5, 0.43, 0.37, 0.32, 0.27, 0.22, 0.17)],
)
