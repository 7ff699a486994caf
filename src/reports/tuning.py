"""The tables of a tune: its best trade-offs, and what each stage of its winner contributes."""

from collections.abc import Sequence

from .. import Row, Run
from ..toolkit.results import best_trade_offs, closeness, request_ms
from .content import figure, time_text
from .sheets import Sheet, sheet


def searched(run: Run) -> list[Row]:
    """Confirmations are a case of their own."""
    return next(iter(run.by_case().values()))


def leading_metric(rows: Sequence[Row]) -> str | None:
    """One that has a limit. None if no picture was judged, so that the step's error stands in."""
    scores = [item for row in rows if row.quality for item in row.quality.scores.items()]
    scores.sort(key=lambda item: item[1].limit is None)
    return scores[0][0] if scores else None


def quality_title(metric: str | None) -> str:
    return f"worst {metric}" if metric else "error of a step"


def tuning_sheets(run: Run) -> list[Sheet]:
    sheets = [_contributions(run), _trade_offs(searched(run))] if run.tuning else []
    return [each for each in sheets if each.lines]


def _trade_offs(rows: Sequence[Row]) -> Sheet:
    metric = leading_metric(rows)
    lines = [
        [
            f"{number}. {row.label}",
            time_text(row.new_length or row.pipeline, 1000),
            figure(closeness(row, metric), 4),
        ]
        for number, row in enumerate(best_trade_offs(rows, metric), 1)
    ]
    header = {"backend": False, "generation s": True, quality_title(metric): True}
    return sheet("Best trade-offs: no other row is both faster and closer to eager", header, lines)


def _contributions(run: Run) -> Sheet:
    assert run.tuning
    rows, metric = {row.id: row for row in run}, leading_metric(searched(run))
    lines = []
    for each in run.tuning.contributions:
        before, after = rows[each.without], rows[each.added]
        ends = (figure(closeness(row, metric), 4) or "exact" for row in (before, after))
        gain = f"{request_ms(before) / request_ms(after):.2f}x"
        lines.append([each.stage, gain, " to ".join(ends), before.label])
    header = {"stage": False, "speed-up": True, quality_title(metric): True, "added to": False}
    return sheet("What each stage of the winner contributes", header, lines)
