"""What a tune found, from its stored rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .comparison import Comparison, row_vs_eager
from .model import CUT_SHORT, Row, Run
from .ranking import fastest_first

GIB = 2**30


class Confirmation(NamedTuple):
    row: Row
    eager: Row
    comparison: Comparison | None
    """None if either has no time, or the row misses a limit."""


def confirmations_of(run: Run, label: str) -> list[Confirmation]:
    """Those of a stack that were not cut short, with the latest last."""
    assert run.tuning
    found, most_gib = [], run.tuning.max_memory_gib
    for rows in list(run.by_case().values())[1:]:
        finished = [row for row in rows if row.status not in CUT_SHORT]
        row = next((each for each in finished if each.label == label), None)
        eager = next((each for each in finished if each.is_baseline), None)
        if not (row and eager):
            continue
        comparison = None
        if row.status == eager.status == "ok" and fits(row, most_gib):
            # Where eager does not fit, a stack need not be faster.
            comparison = row_vs_eager(row) if fits(eager, most_gib) else Comparison.FASTER
        found.append(Confirmation(row, eager, comparison))
    return found


def closeness(row: Row, metric: str | None) -> float | None:
    """Its worst score, or with no metric its step's error."""
    if metric is None:
        return row.error
    score = row.quality.scores.get(metric) if row.quality else None
    return score.worst if score else None


def best_trade_offs(rows: Sequence[Row], metric: str | None) -> list[Row]:
    """Fastest first, of the rows that beat eager. None is both faster and closer than another."""
    found: list[Row] = []
    bar = -math.inf
    for row in fastest_first([row for row in rows if row.status == "ok"]):
        if row.is_baseline:
            return [*found, row]
        if (value := closeness(row, metric)) is None:
            continue
        is_higher_better = metric and row.quality and row.quality.scores[metric].higher_is_better
        if (merit := value if is_higher_better else -value) > bar:
            found.append(row)
            bar = merit
    return found


def fits(row: Row, max_memory_gib: float | None) -> bool:
    return not max_memory_gib or (row.peak_memory_bytes or 0) <= max_memory_gib * GIB
