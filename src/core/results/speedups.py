"""What follows for each row from the eager row of its case, which is the only baseline."""

import math
from collections.abc import Sequence
from dataclasses import fields

from .comparison import Comparison, Pair, drift_between, generation_vs_eager, generations_of
from .figures import TIMER_NAMES, Figures, Timing
from .model import Row
from .ranking import eager_row
from .stats import Estimate

Speedup = tuple[float, tuple[float, float]] | tuple[None, None]


def link_baseline(rows: Sequence[Row]) -> None:
    """`rows` are those of one case."""
    eager = eager_row(rows)
    figures = eager and Figures(
        **{each.name: getattr(eager, each.name) for each in fields(Figures)}
    )
    for row in rows:
        row.baseline = figures if row.step else None


def add_speedups(rows: Sequence[Row]) -> None:
    """`rows` are those of one case. Without an eager row that is ok, they get none."""
    link_baseline(rows)
    eager = eager_row(rows)
    for row in rows:
        row.drift = drift_between(row, eager) if eager else None
        row.speedup, row.speedup_ci95 = _speedup(row, row.step, eager.step if eager else None)
        add_pipeline_speedup(row)
        for name, shape in row.new_shapes.items():
            theirs = eager.new_shapes.get(name) if eager and eager is not row else None
            shape.speedup, shape.speedup_ci95 = _speedup(
                row, shape.step, theirs.step if theirs else None
            )
        row.break_even_generations = break_even(row)
        if (warning := _mixed_timers(row)) and warning not in row.warnings:
            row.warnings.append(warning)


def add_pipeline_speedup(row: Row) -> None:
    pair = None
    if row.pipeline and row.baseline and row.baseline.pipeline:
        pair = generations_of(row, row.baseline)
    row.pipeline_speedup, row.pipeline_speedup_ci95 = _speedup(row, *pair or (None, None))


def break_even(row: Row) -> int | None:
    """Generations until compiling has paid for itself; None if it saves no measurable time."""
    pair = generations_of(row, row.baseline or Figures())
    if not pair or row.compile_s is None or generation_vs_eager(row) is not Comparison.FASTER:
        return None
    return max(1, math.ceil(row.compile_s * 1000 / (pair.rival.median_ms - pair.own.median_ms)))


def _speedup(row: Row, own: Timing | None, eager: Timing | None) -> Speedup:
    if not (own and eager):
        return None, None
    is_itself = row.is_baseline and own == eager
    gain = Estimate(1.0, 1.0, 1.0) if is_itself else Pair(own, eager).speedup(row.drift)
    return gain.value, gain.interval


def _mixed_timers(row: Row) -> str | None:
    if not (row.step and row.baseline and row.baseline.step) or row.skipped_share is not None:
        return None  # a cache has no other time
    if row.step.timer == row.baseline.step.timer:
        return None
    first, second = (
        TIMER_NAMES[each] for each in sorted({row.step.timer, row.baseline.step.timer})
    )
    return f"its step's speed-up compares a time {first} with one {second}"
