"""A tune's chart of time against quality."""

from collections.abc import Sequence
from itertools import pairwise

from ... import Row
from ...toolkit.results import best_trade_offs, closeness, request_ms
from ..content import printable
from ..tuning import leading_metric, quality_title
from .charts import Plot, Point, Series, plot

_SLOWEST_SHOWN = 1.5
"""Of eager's time. One very slow row would squeeze all the others."""


def time_against_quality(rows: Sequence[Row]) -> Plot | None:
    metric, eager = leading_metric(rows), rows[0]
    if not eager.pipeline:
        return None
    eager_s = request_ms(eager) / 1000
    points: dict[str, Point] = {
        row.id: (request_ms(row) / 1000, value)
        for row in rows
        if row.pipeline and request_ms(row) / 1000 < _SLOWEST_SHOWN * eager_s
        if not row.is_baseline and (value := closeness(row, metric)) is not None
    }
    if not points:
        return None
    best = [points.pop(row.id) for row in best_trade_offs(rows, metric) if row.id in points]
    allowed = [points.pop(row.id) for row in rows if row.status == "ok" and row.id in points]
    top = max(y for _, y in [*best, *allowed, *points.values()])
    numbers = [str(number + 1) for number in range(len(best))]
    series = [
        Series("best trade-offs", 0, best, list(pairwise(best)), numbers),
        Series("other rows", 7, allowed),
        Series("inaccurate", 6, list(points.values())),
        Series("eager's time", 2, [], [((eager_s, 0), (eager_s, top))]),
    ]
    scores = [row.quality.scores[metric] for row in rows if metric and row.quality]
    if scores and (limit := scores[0].limit) is not None:
        series.append(Series("the limit", 1, [], [((0, limit), (eager_s, limit))]))
    note = f"{'Higher' if scores and scores[0].higher_is_better else 'Lower'} and further left is "
    note += f"better. Rows that take over {_SLOWEST_SHOWN} times eager's time are left out."
    axes = ("time of a generation, s", printable(quality_title(metric)))
    drawn = [each for each in series if each.markers or each.segments]
    return plot("Time against quality", note, axes, drawn)
