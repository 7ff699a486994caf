"""What changed between two runs, or two rows, and whether it is more than drift."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from ..config.paths import as_typed
from ..errors import ConfigError
from .comparison import SINGLE_PROCESS_FLOOR, drift_between
from .differences import differences
from .figures import TIMER_NAMES, Score, Timing
from .model import Row, Run
from .stats import Estimate, ratio, ratio_of_means, spread, widened
from .verdict import run_warnings, share_eager

# What identical code differs by, at 95 %, where the repeats cannot show it.
_RUN_DRIFT = 0.01
_RUN_DRIFT_WITHOUT_REPEATS = 0.05
_COMPILE_DRIFT_WITHOUT_REPEATS = 0.25

_IN_DECIBELS = ("psnr", "snr")
_USUAL_DROP_DB = 3.0

_HARDWARE = ("device", "cpu", "cpu_threads", "passive_waiting", "power_limit_w")
_WHERE_ONLY = ("host", "gpu", "node", "interpreter")


@dataclass(frozen=True)
class Change:
    old: float
    new: float
    ci95: tuple[float, float] | None = None
    """Of new over old. Memory, error and quality, which hardly vary, have none."""
    has_repeats: bool = False

    @property
    def percent(self) -> float | None:
        return (self.new / self.old - 1) * 100 if self.old else None

    @property
    def is_significant(self) -> bool:
        return bool(self.ci95 and not self.ci95[0] <= 1 <= self.ci95[1])

    def exceeds(self, percent: float) -> bool:
        """Whether it grew by more than that, and by more than any noise that it has."""
        return (self.percent or 0) > percent and (self.is_significant or self.ci95 is None)


@dataclass(frozen=True, kw_only=True)
class RowChange:
    """`old` or `new` is None for a row that only one side has."""

    label: str
    old: Row | None
    new: Row | None
    step: Change | None = None
    generation: Change | None = None
    new_length: Change | None = None
    compile: Change | None = None
    memory: Change | None = None
    error: Change | None = None
    quality: dict[str, Change] = field(default_factory=dict)
    """The worst value of each metric that both sides have."""


@dataclass(frozen=True)
class Changes:
    rows: list[RowChange]
    differences: list[str] = field(default_factory=list)
    """Between the environments, parameters and options of matched rows."""
    warnings: list[str] = field(default_factory=list)

    def regressions(
        self,
        above_percent: float | None = None,
        *,
        memory_percent: float | None = None,
        compile_percent: float | None = None,
        quality_drop: float | Mapping[str, float] | None = None,
    ) -> list[str]:
        """Changes beyond these thresholds, and rows or figures that vanished or stopped being ok.

        `quality_drop` is how much worse a worst score may get: by metric, or in dB for `psnr` and
        `snr`. Those two are held to 3 dB unless it says otherwise.
        """
        named = dict(quality_drop) if isinstance(quality_drop, Mapping) else {}
        judged = {name for row in self.rows for name in _scores(row.old)}
        for name in sorted(named.keys() - judged):
            raise ConfigError(
                f"no old row has a score called {name!r}, so it cannot be held to one"
            )
        if quality_drop is None or isinstance(quality_drop, Mapping):
            quality_drop = _USUAL_DROP_DB
        drops = dict.fromkeys(_IN_DECIBELS, quality_drop) | named
        percents = {
            "step": above_percent,
            "generation": above_percent,
            "generation on new lengths": above_percent,
            "compile time": compile_percent,
            "peak memory": memory_percent,
        }
        for what, limit in (percents | drops).items():
            if limit is not None and not (isinstance(limit, int | float) and limit >= 0):
                raise ConfigError(f"the threshold for {what} must be from 0 up, got {limit!r}")
        return [found for row in self.rows for found in _regressions(row, percents, drops)]


def _regressions(
    row: RowChange, percents: Mapping[str, float | None], drops: Mapping[str, float]
) -> Iterator[str]:
    old, new = row.old, row.new
    if old is None or old.status != "ok":
        return
    if new is None:
        yield f"{row.label} vanished"
        return
    if new.status != "ok":
        yield f"{row.label} was ok, and is now {new.status}: {new.reason}"
        return
    figures = {
        "step": (row.step, old.step and not new.step),
        "generation": (row.generation, old.pipeline and not new.pipeline),
        "generation on new lengths": (row.new_length, old.new_length and not new.new_length),
        "compile time": (
            row.compile,
            old.compile_s and new.compile_s is None and not new.is_baseline,
        ),
        "peak memory": (row.memory, old.peak_memory_bytes and new.peak_memory_bytes is None),
    }
    for what, (change, is_lost) in figures.items():
        if (limit := percents[what]) is None:
            continue
        if is_lost:
            yield f"the {what} of {row.label} is no longer measured"
        elif change and change.exceeds(limit):
            how = {"compile time": "longer", "peak memory": "higher"}.get(what, "slower")
            yield f"the {what} of {row.label} is {change.percent:.1f}% {how}"
    # A row that is now lossless has passed stricter checks, and has no scores.
    for name, score in _scores(old).items() if new.lossy else ():
        if name not in drops:
            continue
        if (change := row.quality.get(name)) is None:
            yield f"the {name} of {row.label} is no longer measured"
        elif (change.old - change.new) * (1 if score.higher_is_better else -1) > drops[name]:
            yield (
                f"the worst {name} of {row.label} went from {change.old:.4g} to {change.new:.4g}, "
                f"which is worse by more than {drops[name]:g}"
            )


def _scores(row: Row | None) -> dict[str, Score]:
    return row.quality.scores if row and row.quality else {}


def changes_between(
    pairs: Sequence[tuple[str, Row | None, Row | None]], same_run: bool, runs: tuple[Run, Run]
) -> Changes:
    rows = [_row_change(label, old, new, same_run) for label, old, new in pairs]
    matched = [(old, new) for _, old, new in pairs if old and new]
    differing = (found for old, new in matched for found in _differences(old, new))
    warnings = [warning for old, new in matched for warning in _warnings(old, new, same_run)]
    same_file = _prompt_file(runs[0]) == _prompt_file(runs[1])
    warnings += [warning for row in rows if (warning := _quality_warning(row, same_file))]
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
    drift = spread(1, drift_between(new, old) or 1) if same_run and share_eager(old, new) else 0
    return RowChange(
        label=label,
        old=old,
        new=new,
        step=time_change(old.step, new.step, same_run, drift),
        generation=time_change(old.pipeline, new.pipeline, same_run, drift),
        new_length=time_change(old.new_length, new.new_length, same_run, drift),
        compile=_compile_change(old, new, same_run),
        memory=_plain(old.peak_memory_bytes, new.peak_memory_bytes),
        error=_plain(old.error, new.error),
        quality={
            name: Change(score.worst, _scores(new)[name].worst)
            for name, score in _scores(old).items()
            if name in _scores(new)
        },
    )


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


def _quality_warning(row: RowChange, same_file: bool) -> str | None:
    old, new = row.old, row.new
    if not (old and new and new.lossy and old.status == new.status == "ok"):
        return None
    if not old.quality:
        return f"the old side of {row.label} has no quality scores, so none is compared"
    if not new.quality:
        return None
    params = _shared(old.params, new.params)
    is_alike = all(params[0].get(key) == params[1].get(key) for key in ("prompt", "seed"))
    if same_file and is_alike and old.quality.samples == new.quality.samples:
        return None
    return "quality was judged on different prompts or seeds, which alone can change its scores"


def _prompt_file(run: Run) -> str | None:
    """The digest of `run.prompts`, since a file can move, or change under its name."""
    path = run.config.get("run", {}).get("prompts")
    keys = (f"the file {Path(each)}" for each in (path, as_typed(path)) if each)
    return next((run.setup[key] for key in keys if key in run.setup), path)


def _shared(old: dict[str, Any], new: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A key that only one has came with another release."""
    return _without(old, old.keys() - new.keys()), _without(new, new.keys() - old.keys())


def _without(table: dict[str, Any], keys: Any) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in keys}
