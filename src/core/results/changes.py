"""What changed between two runs, or two rows, and whether it is more than drift."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any

from .differences import differences
from .model import TIMER_NAMES, Figures, Row, Timing
from .standing import SINGLE_PROCESS_FLOOR
from .stats import Estimate, ratio, ratio_of_means, spread, widened
from .verdict import run_warnings, share_eager

# What identical code differs by, at 95 %, where the repeats cannot show it.
_RUN_DRIFT = 0.01
_RUN_DRIFT_WITHOUT_REPEATS = 0.05
_COMPILE_DRIFT_WITHOUT_REPEATS = 0.25

_HARDWARE = ("device", "cpu", "cpu_threads", "power_limit_w")
_WHERE_ONLY = ("host", "gpu", "node", "interpreter")


@dataclass(frozen=True)
class Change:
    old: float
    new: float
    ci95: tuple[float, float] | None = None
    """Of new over old. Memory and error, which hardly vary, have none."""
    has_repeats: bool = False

    @property
    def percent(self) -> float | None:
        return (self.new / self.old - 1) * 100 if self.old else None

    @property
    def is_significant(self) -> bool:
        return bool(self.ci95 and not self.ci95[0] <= 1 <= self.ci95[1])


@dataclass(frozen=True, kw_only=True)
class RowChange:
    """`old` or `new` is None for a row that only one side has."""

    label: str
    old: Row | None
    new: Row | None
    step: Change | None = None
    generation: Change | None = None
    compile: Change | None = None
    memory: Change | None = None
    error: Change | None = None

    def regression(self, above_percent: float) -> str | None:
        if self.old is None or self.old.status != "ok":
            return None
        if self.new is None:
            return f"{self.label} vanished"
        if self.new.status != "ok":
            return f"{self.label} was ok, and is now {self.new.status}: {self.new.reason}"
        for what, change in (("step", self.step), ("generation", self.generation)):
            if change and change.is_significant and (change.percent or 0) > above_percent:
                return f"the {what} of {self.label} is {change.percent:.1f}% slower"
        return None


@dataclass(frozen=True)
class Changes:
    rows: list[RowChange]
    differences: list[str] = field(default_factory=list)
    """Between the environments, parameters and options of matched rows."""
    warnings: list[str] = field(default_factory=list)

    def regressions(self, above_percent: float) -> list[str]:
        """Significant slowdowns beyond that share, and rows that vanished or stopped being ok."""
        return [found for row in self.rows if (found := row.regression(above_percent))]


def changes_between(pairs: Sequence[tuple[str, Row | None, Row | None]], same_run: bool) -> Changes:
    rows = [_row_change(label, old, new, same_run) for label, old, new in pairs]
    matched = [(old, new) for _, old, new in pairs if old and new]
    differing = (found for old, new in matched for found in _differences(old, new))
    warnings = [warning for old, new in matched for warning in _warnings(old, new, same_run)]
    return Changes(rows, list(dict.fromkeys(differing)), list(dict.fromkeys(warnings)))


def matched_rows(
    old: Sequence[Row], new: Sequence[Row]
) -> list[tuple[str, Row | None, Row | None]]:
    """By id; then by name, so that a changed option or shape is compared, and pointed out."""
    is_single = all(len({row.case_label for row in rows}) == 1 for rows in (old, new))

    def name(row: Row) -> str:
        return row.label if is_single else f"{row.case_label}: {row.label}"

    partners: dict[str, Row] = {}
    unmatched = {row.id: row for row in new}
    keys: list[Callable[[Row], str]] = [lambda row: row.id, name]
    for key in keys:
        candidates = {key(row): row for row in unmatched.values()}
        for row in old:
            if row.id not in partners and (partner := candidates.pop(key(row), None)):
                partners[row.id] = unmatched.pop(partner.id)
    return [
        *((name(row), row, partners.get(row.id)) for row in old),
        *((name(row), None, row) for row in unmatched.values()),
    ]


def time_change(
    old: Timing | None, new: Timing | None, same_run: bool, seen_drift: float = 0
) -> Change | None:
    """Each worker is one observation, since its samples share its luck."""
    if old is None or new is None:
        return None
    if with_repeats := _of_repeats(old.repeat_medians_ms, new.repeat_medians_ms, same_run):
        return with_repeats
    drift = max(seen_drift, SINGLE_PROCESS_FLOOR if same_run else _RUN_DRIFT_WITHOUT_REPEATS)
    interval = widened(ratio(new.estimate, old.estimate), drift).interval
    return Change(old.median_ms, new.median_ms, interval)


def _of_repeats(old: Sequence[float], new: Sequence[float], same_run: bool) -> Change | None:
    if min(len(old), len(new)) < 2:
        return None
    interval = widened(ratio_of_means(new, old), 0 if same_run else _RUN_DRIFT).interval
    return Change(geometric_mean(old), geometric_mean(new), interval, has_repeats=True)


def _row_change(label: str, old: Row | None, new: Row | None, same_run: bool) -> RowChange:
    if old is None or new is None:
        return RowChange(label=label, old=old, new=new)
    is_eager_same = same_run and share_eager(old, new)
    before, after = ((is_eager_same and row.baseline) or Figures() for row in (old, new))
    step_drift = _gap(before.step, after.step)
    # Workers can share eager's generations, and then only its step shows their drift.
    drift = max(step_drift, _gap(before.pipeline, after.pipeline))
    return RowChange(
        label=label,
        old=old,
        new=new,
        step=time_change(old.step, new.step, same_run, step_drift),
        generation=time_change(old.pipeline, new.pipeline, same_run, drift),
        compile=_compile_change(old, new, same_run),
        memory=_plain(old.peak_memory_bytes, new.peak_memory_bytes),
        error=_plain(old.error, new.error),
    )


def _gap(first: Timing | None, second: Timing | None) -> float:
    return spread(first.median_ms, second.median_ms) if first and second else 0


def _compile_change(old: Row, new: Row, same_run: bool) -> Change | None:
    if not old.compile_s or not new.compile_s:
        return None
    if with_repeats := _of_repeats(old.repeat_compile_s, new.repeat_compile_s, same_run):
        return with_repeats
    exact = Estimate(*[new.compile_s / old.compile_s] * 3)
    interval = widened(exact, _COMPILE_DRIFT_WITHOUT_REPEATS).interval
    return Change(old.compile_s, new.compile_s, interval)


def _plain(old: float | None, new: float | None) -> Change | None:
    return None if old is None or new is None else Change(old, new)


def _differences(old: Row, new: Row) -> Iterator[str]:
    if old.environment and new.environment:
        yield from differences(
            _without(old.environment, _WHERE_ONLY), _without(new.environment, _WHERE_ONLY)
        )
    yield from differences({"workload": old.workload}, {"workload": new.workload})
    yield from differences(*_shared(old.params, new.params))
    if old.use == new.use:
        yield from (f"{new.label}: {d}" for d in differences(*_shared(old.options, new.options)))


def _warnings(old: Row, new: Row, same_run: bool) -> Iterator[str]:
    if not (old.step and new.step):
        return
    if any(old.environment.get(key) != new.environment.get(key) for key in _HARDWARE):
        yield "the hardware or thread count differs, so these changes are not the software's alone"
    elif old.environment.get("gpu") != new.environment.get("gpu"):
        yield "the rows ran on two cards of one kind, which can differ in speed, as can their hosts"
    if old.step.timer != new.step.timer:
        first, second = (TIMER_NAMES[timer] for timer in sorted({old.step.timer, new.step.timer}))
        yield f"a time {first} is compared with one {second}"
    inputs = [{name: t.inputs for name, t in row.targets.items()} for row in (old, new)]
    if any(differences(*_shared(*inputs))):
        yield "the shapes or dtypes of the inputs differ, so the rows did different work"
    elif old.params.get("steps") != new.params.get("steps"):
        yield "the number of steps differs, so the generations did different work"
    if same_run and share_eager(old, new):
        yield from run_warnings([old, new])
    if old.baseline and new.baseline and not same_run:
        eager = time_change(old.baseline.step, new.baseline.step, same_run)
        if eager and eager.is_significant:
            yield (
                "eager's step changed too: by the machine, or by code that eager shares. "
                "To tell which, put both versions in one run"
            )


def _shared(old: dict[str, Any], new: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A key that only one has came with another release."""
    return _without(old, old.keys() - new.keys()), _without(new, new.keys() - old.keys())


def _without(table: dict[str, Any], keys: Any) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in keys}
