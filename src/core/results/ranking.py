"""The fastest of some rows, and whether it is worth deploying."""

from collections.abc import Sequence

from .comparison import Comparison, compare_generations, compare_rows, compare_targets, row_vs_eager
from .model import Ranking, Row


def fastest_first(rows: Sequence[Row]) -> list[Row]:
    """The rows that have a time."""
    return sorted((row for row in rows if row.overall_time), key=request_ms)


def request_ms(row: Row) -> float:
    """What both the verdict and `tune` rank by."""
    assert row.overall_time
    eager = row.baseline
    if eager and eager.new_length and eager.pipeline and not row.new_length:
        # It refused the longer prompts, and must not gain by having had the shorter ones.
        return row.overall_time.median_ms * eager.new_length.median_ms / eager.pipeline.median_ms
    return row.overall_time.median_ms


def rankable(rows: Sequence[Row]) -> list[Row]:
    """A row that takes one length of prompt gives way to any that takes all and beats eager."""
    if any(row.new_length and row_vs_eager(row) is Comparison.FASTER for row in rows):
        return [row for row in rows if row.takes_any_length]
    return list(rows)


def rank(rows: Sequence[Row]) -> Ranking | None:
    """Ties are not transitive, so all are judged from the row with the shortest generation.

    The rows that tie with it may take the lead by their targets, in order of generation time.
    """
    if not (ordered := fastest_first(rankable(rows))):
        return None
    best = quickest = ordered[0]
    comparisons = [(row, compare_generations(row, quickest)) for row in ordered[1:]]
    for row, comparison in comparisons:
        if (
            comparison is Comparison.TIED
            and compare_targets(row, best) is Comparison.FASTER
            and not _is_outrun(row, ordered)
        ):
            best = row
    ranking = Ranking(fastest=best.label, ties=[])
    for row in [
        quickest,
        *(row for row, comparison in comparisons if comparison is not Comparison.SLOWER),
    ]:
        comparison = compare_rows(row, best)
        if row is best or comparison is Comparison.SLOWER:
            continue
        if comparison is Comparison.TIED:
            ranking.ties.append(row.label)
        elif comparison is Comparison.TOO_NOISY or not _is_outrun(row, ordered):
            ranking.too_noisy.append(row.label)
    return ranking


def _is_outrun(row: Row, rows: Sequence[Row]) -> bool:
    return any(compare_generations(row, other) is Comparison.SLOWER for other in rows)


def eager_row(rows: Sequence[Row]) -> Row | None:
    return next((row for row in rows if row.is_baseline and row.status == "ok"), None)


def winner(ranking: Ranking | None, rows: Sequence[Row]) -> Row | None:
    """The fastest row, if it clearly beats eager."""
    best = next((row for row in rows if ranking and row.label == ranking.fastest), None)
    if not best or best.is_baseline or row_vs_eager(best) is not Comparison.FASTER:
        return None
    return best
