"""The output of `bench-backends compare`."""

from collections.abc import Callable, Iterator, Sequence

from .. import Change, Changes, Row, RowChange
from ..toolkit.results import Estimate
from . import markdown
from .content import error_text, figure, is_lopsided, printable
from .grid import laid_out
from .sheets import Sheet, sheet

_HEADER = {
    "row": False,
    "figure": False,
    "old": True,
    "new": True,
    "change": True,
    "finding": False,
}


def as_text(changes: Changes, regressions: Sequence[str], width: int) -> str:
    notes = map(printable, _notes(changes, regressions))
    return "\n".join([*laid_out(_sheet(changes), width), "", *notes]).strip() + "\n"


def as_markdown(changes: Changes, regressions: Sequence[str]) -> str:
    notes = markdown.bullets(_notes(changes, regressions))
    return f"{markdown.table(_sheet(changes))}\n\n{notes}".strip() + "\n"


def _sheet(changes: Changes) -> Sheet:
    return sheet("", _HEADER, [[row.label, *line] for row in changes.rows for line in _lines(row)])


def _lines(row: RowChange) -> Iterator[list[str | None]]:
    old, new = (side.status if side else "absent" for side in (row.old, row.new))
    if (old, new) != ("ok", "ok"):
        yield ["status", old, new, None, None]
    figures: dict[str, tuple[Change | None, Callable[[float], str | None]]] = {
        "generation s": (row.generation, lambda ms: figure(ms / 1000, 4)),
        "new length s": (row.new_length, lambda ms: figure(ms / 1000, 4)),
        "step ms": (row.step, lambda ms: figure(ms, 4)),
        "compile s": (row.compile, figure),
        "peak GiB": (row.memory, lambda size: figure(size / 2**30)),
        "error": (row.error, error_text),
    }
    for name, (change, shown) in figures.items():
        if change:
            yield [name, shown(change.old), shown(change.new), _percent(change), _finding(change)]
    if row.old and row.new:
        yield from _quality_lines(row.old, row.new)


def _quality_lines(*sides: Row) -> Iterator[list[str | None]]:
    """A score changes by a difference: a percentage of decibels would mean nothing."""
    old, new = (side.quality.scores if side.quality else {} for side in sides)
    for name in old | new:
        values = [figure(each[name].worst, 4) if name in each else None for each in (old, new)]
        gap = new[name].worst - old[name].worst if name in old and name in new else None
        finding = None
        if gap:
            finding = "better" if (gap > 0) == new[name].higher_is_better else "worse"
        yield [f"worst {name}", *values, None if gap is None else f"{gap:+.3g}", finding]


def _percent(change: Change) -> str | None:
    if change.percent is None:
        return None
    if change.ci95 and is_lopsided(Estimate(change.new / change.old, *change.ci95)):
        low, high = (f"{(end - 1) * 100:+.3g}%" for end in change.ci95)
        return f"{change.percent:+.1f}% ({low} to {high})"
    spread = f" ±{(change.ci95[1] - change.ci95[0]) * 50:.1f}" if change.ci95 else ""
    return f"{change.percent:+.1f}%{spread}"


def _finding(change: Change) -> str | None:
    if change.ci95 is None:
        return None
    if change.is_significant:
        return "slower" if change.new > change.old else "faster"
    return "within noise" if change.has_repeats else "inconclusive"


def _notes(changes: Changes, regressions: Sequence[str]) -> Iterator[str]:
    yield from (f"Differs: {difference}." for difference in changes.differences)
    yield from (f"Warning: {warning}." for warning in changes.warnings)
    if any(row.step and _finding(row.step) == "inconclusive" for row in changes.rows):
        yield (
            "Without repeats on both sides a small change cannot be told from drift; "
            "measure with --repeats 5, and raise any backend's own repeats."
        )
    yield from (f"Regression: {regression}." for regression in regressions)
