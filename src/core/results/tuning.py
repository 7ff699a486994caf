"""What a tune found, from its stored rows."""

import math
from collections.abc import Iterator, Sequence

from .model import CUT_SHORT, Row, Run
from .ranking import against_eager, eager_row, fastest_first
from .standing import Standing

GIB = 2**30


def confirmation(row: Row, rows: Sequence[Row], max_memory_gib: float | None) -> Standing | None:
    """Of a row against the eager of its case. None if either has no time, or it misses a limit.

    Where eager does not fit, a stack need not be faster.
    """
    if not (eager := eager_row(rows)) or row.status != "ok" or not fits(row, max_memory_gib):
        return None
    return against_eager(row, rows) if fits(eager, max_memory_gib) else Standing.FASTER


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


def tuning_sentences(run: Run) -> Iterator[str]:
    assert run.tuning
    eager, *_ = run.results
    tuning, winner, most_gib = run.tuning, run.winner, run.tuning.max_memory_gib
    if winner and not winner.is_baseline:
        yield f"Use {winner.label}."
        yield _confirmed(run, winner)
        if winner.label in _too_noisy(run):
            yield "That time is too noisy to be sure of, but in the search it was clearly faster."
    elif winner:
        yield f"Keep {winner.label}."
        yield "No stack that was tried is clearly faster within the limits."
        if noisy := _too_noisy(run):
            yield f"It is too noisy to say whether {noisy[-1]} beats it; quiet the machine."
    else:
        yield f"There is no recipe: {_why_none(run, most_gib)}."
    if eager.model.get("random_weights"):
        yield "On random weights, quality and a cache's gain mean nothing, so no cache was tried."
    if tuning.untried and eager.status == "ok":
        how = "--resume" + f" --budget {tuning.resume_budget_s}" * bool(tuning.resume_budget_s)
        yield f"There was no time to try {', '.join(tuning.untried)}; {how} goes on from here."


def _why_none(run: Run, most_gib: float | None) -> str:
    (eager, *searched), *_ = run.by_case().values()
    if eager.status not in ("ok", *CUT_SHORT):
        return f"{eager.label} itself ended {eager.status}"
    if eager.step and not any(row.status == "ok" and fits(row, most_gib) for row in run):
        return f"nothing that was tried fits {most_gib:g} GiB"
    if any(row.status == "failed" for row in searched) and not any(row.step for row in searched):
        return "every stack that could run failed"
    return "the search ended before a stack was confirmed"


def _too_noisy(run: Run) -> list[str]:
    """The labels of the stacks whose latest confirmation was too noisy to judge."""
    assert run.tuning
    _, *confirmations = run.by_case().values()
    standings = {
        row.label: confirmation(row, rows, run.tuning.max_memory_gib)
        for rows in confirmations
        for row in rows
        if not row.is_baseline and row.status not in CUT_SHORT
    }
    return [label for label, standing in standings.items() if standing is Standing.TOO_NOISY]


def _confirmed(run: Run, winner: Row) -> str:
    """The time is that of its last confirmation, and the quality the worst of them all."""
    speedup = winner.pipeline_speedup or winner.speedup
    sentence = f"On inputs that the search did not use, it is {speedup:.2f}x as fast as eager"
    _, *confirmations = run.by_case().values()
    tries = [row for rows in confirmations for row in rows if row.label == winner.label]
    limited = []
    for name, score in winner.quality.scores.items() if winner.quality else ():
        if score.limit is not None:
            values = [each for row in tries if (each := closeness(row, name)) is not None]
            worst = (min if score.higher_is_better else max)([score.worst, *values])
            limited.append(f"{name} of {worst:.4g}")
    return sentence + f", with a worst {' and '.join(limited)}" * bool(limited) + "."


def fits(row: Row, max_memory_gib: float | None) -> bool:
    return not max_memory_gib or (row.peak_memory_bytes or 0) <= max_memory_gib * GIB
