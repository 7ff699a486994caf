"""The page's charts, in percent of their frame.

A plotting library's SVG has a fixed size, so its text shrinks on a phone and ignores dark mode.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from typing import Any, ClassVar, NamedTuple

from ... import Row
from ...toolkit.results import Estimate, fastest_first, labelled
from ..content import BACKEND, SPEEDUP, STEP_SPEEDUP, figure, printable, time_text
from ..sheets import timed_targets, times_outside

MOST_BARS = 24
MOST_SERIES = 8
_MOST_SCALING_PLOTS = 12
_MOST_TICKS = 6
_GREY = 7
_IMAGES_WITHOUT_BREAK_EVEN = 100

Point = tuple[float, float]
_Lines = dict[str, list[tuple[Any, float | None]]]
"""For each backend, a swept value and the time there, if the row is `ok`."""


class Bar(NamedTuple):
    label: str
    text: str
    kind: str
    percent: Estimate


@dataclass(frozen=True)
class Bars:
    kind: ClassVar[str] = "bars"
    title: str
    note: str
    bars: list[Bar]


class Segment(NamedTuple):
    label: str
    style: int
    start: float
    length: float


@dataclass(frozen=True)
class Stacks:
    kind: ClassVar[str] = "stacks"
    title: str
    note: str
    legend: list[tuple[str, int]]
    bars: list[tuple[str, str, list[Segment]]]
    """A row's name, the text beside it, and its parts."""


@dataclass(frozen=True)
class Series:
    label: str
    style: int
    """Picks a colour, a marker and a dash together, so that colour alone tells nothing."""
    markers: list[Point]
    segments: list[tuple[Point, Point]] = field(default_factory=list)
    captions: Sequence[str] = ()
    """Beside its markers."""


@dataclass(frozen=True)
class Plot:
    kind: ClassVar[str] = "plot"
    title: str
    note: str
    x_title: str
    y_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]


Chart = Bars | Stacks | Plot


def of_case(rows: Sequence[Row]) -> list[Chart]:
    contenders = _fastest([row for row in rows if row.status == "ok"], MOST_SERIES)
    drawn: list[Chart] = [
        latency(rows),
        breakdown(rows),
        _speed_against_compile_time(contenders),
        _total_time(contenders),
        _plain_bars("Peak memory", "GiB", rows, lambda row: (row.peak_memory_bytes or 0) / 2**30),
        _plain_bars("Energy of a step", "J", rows, lambda row: row.energy_j),
    ]
    return [chart for chart in drawn if (chart.series if isinstance(chart, Plot) else chart.bars)]


def latency(rows: Sequence[Row]) -> Bars:
    is_pipeline = any(row.pipeline for row in rows)
    what, speedup = ("generation", SPEEDUP) if is_pipeline else ("step", STEP_SPEEDUP)
    unit = (1000, " s") if is_pipeline else (1, " ms")
    values = [
        (row, time.estimate, ", ".join(filter(None, [time_text(time, *unit), speedup.cell(row)])))
        for row in _fastest(rows, MOST_BARS)
        if (time := row.overall_time)
    ]
    note = "Median, 95 % interval and speed-up over eager. Shorter is better."
    if any(row.new_length for row in rows):
        note += " Each prompt has a new length."
    note += f" The fastest {MOST_BARS}." if len(rows) > MOST_BARS else ""
    return _bars(f"Time of a {what}", note, values)


def breakdown(rows: Sequence[Row]) -> Stacks:
    rows = _fastest([row for row in rows if timed_targets([row])], MOST_BARS)
    names = timed_targets(rows)
    others = times_outside(rows)
    *named, rest = map(printable, [*names, *others])
    legend = [*((name, n % _GREY) for n, name in enumerate(named)), (rest, _GREY)]
    parts = [
        [*(_time_in(row, name) for name in names), *(each[n] or 0 for each in others.values())]
        for n, row in enumerate(rows)
    ]
    longest = max(map(sum, parts), default=1)
    bars = []
    for row, times in zip(rows, parts, strict=True):
        starts = [0, *accumulate(times[:-1])]
        segments = [
            Segment(f"{name}: {figure(ms, 4)} ms", style, *_percents(longest, start, ms))
            for (name, style), start, ms in zip(legend, starts, times, strict=True)
            if ms
        ]
        label = _label(row) + (f" ({row.status})" if row.status != "ok" else "")
        share = f"{sum(times[: len(names)]) / sum(times):.0%} in targets"
        bars.append((label, "" if row.outside_targets_ms is None else share, segments))
    note = "Each target's calls, in the order of the legend."
    return Stacks("Where a generation's time goes", note, legend, bars)


def _time_in(row: Row, name: str) -> float:
    time = row.targets[name].in_generation if name in row.targets else None
    return time.median_ms if time else 0


def _percents(whole: float, *parts: float) -> list[float]:
    return [round(min(100, 100 * part / whole), 2) for part in parts]


def scaling(rows: Sequence[Row]) -> list[Plot]:
    """For each swept value, one plot for each setting of the case's other values."""
    groups: dict[tuple[str, str], _Lines] = {}
    # One unit for all plots, also where a sweep mixes pipelines and plain modules.
    is_pipeline = all(row.pipeline for row in rows if row.status == "ok")
    for row in rows:
        timing = row.overall_time if is_pipeline else row.step
        unit_ms = 1000 if is_pipeline else 1
        time = timing.median_ms / unit_ms if timing and row.status == "ok" else None
        for key, value in (row.case | row.swept).items():
            name = "" if key == "workload" else row.workload
            case = labelled(name, {k: v for k, v in row.case.items() if k not in (key, "workload")})
            line = labelled(row.backend, {k: v for k, v in row.swept.items() if k != key})
            lines = groups.setdefault((key, case.strip()), {})
            lines.setdefault(line + (" (lossy)" if row.lossy else ""), []).append((value, time))
    by_key: dict[str, list[tuple[str, _Lines]]] = {}
    for (key, case), lines in groups.items():
        timed = {label: line for label, line in lines.items() if _count_timed(line)}
        if any(_count_timed(line) > 1 for line in timed.values()):
            by_key.setdefault(key, []).append((case, timed))
    plots = []
    for key, cases in by_key.items():
        drawn = cases[: max(1, _MOST_SCALING_PLOTS // len(by_key))]
        share = (
            f". {len(drawn)} of {len(cases)} such plots are drawn"
            if len(drawn) < len(cases)
            else ""
        )
        plots += [_scaling_plot(key, case + share, lines, is_pipeline) for case, lines in drawn]
    return plots


def _count_timed(line: Sequence[tuple[Any, float | None]]) -> int:
    return sum(time is not None for _, time in line)


def _scaling_plot(key: str, case: str, lines: _Lines, is_pipeline: bool) -> Plot:
    values = [value for points in lines.values() for value, _ in points]
    is_numeric = all(type(value) in (int, float) and value >= 0 for value in values)
    names = [] if is_numeric else list(dict.fromkeys(map(_name, values)))
    places = {name: float(place) for place, name in enumerate(names)}
    series = []
    for style, (label, points) in enumerate(list(lines.items())[:MOST_SERIES]):
        times = {v if is_numeric else places[_name(v)]: ms for v, ms in points}
        placed = [(x, ms) if (ms := times[x]) else None for x in sorted(times)]
        segments = [(start, end) for start, end in pairwise(placed) if start and end]
        series.append(Series(printable(label), style, [*filter(None, placed)], segments))
    note = case + (f". The first {MOST_SERIES} backends" if len(lines) > MOST_SERIES else "")
    what, unit = ("Generation", "s a generation") if is_pipeline else ("Step", "ms a step")
    return plot(f"{what} time over {key}", note, (key, unit), series, names)


def _speed_against_compile_time(rows: Sequence[Row]) -> Plot:
    is_pipeline = any(row.pipeline for row in rows)
    series = [
        Series(_label(row), style, [(row.compile_s or 0, speedup)])
        for style, row in enumerate(rows if len(rows) > 1 else ())
        if (speedup := row.pipeline_speedup if is_pipeline else row.speedup)
    ]
    axes = ("cold compile time, s", f"speed-up of a {'generation' if is_pipeline else 'step'}")
    return plot("Speed against compile time", "Higher and further left is better.", axes, series)


def _total_time(rows: Sequence[Row]) -> Plot:
    is_pipeline = any(row.pipeline for row in rows)
    each = [_batch(row) if is_pipeline else 1 for row in rows]
    evens = [(row.break_even_generations or 0) * n for row, n in zip(rows, each, strict=True)]
    most = _ticks(1.5 * max(evens, default=0) or _IMAGES_WITHOUT_BREAK_EVEN)[-1]
    series = []
    for style, (row, batch, even) in enumerate(zip(rows, each, evens, strict=True)):
        timing, start = row.overall_time, row.compile_s or 0
        assert timing
        slope = timing.median_ms / 1000 / batch
        markers: list[Point] = [(even, start + slope * even)] if even else []
        label = _label(row) + (f", pays off after {even:,}" if even else "")
        series.append(Series(label, style, markers, [((0, start), (most, start + slope * most))]))
    unit = "videos" if any(row.video for row in rows) else "images" if is_pipeline else "calls"
    note = "Compiling included. A marker is where a backend overtakes eager."
    axes = (unit, "total time, s")
    return plot(f"Total time against {unit}", note, axes, series if len(rows) > 1 else [])


def _plain_bars(
    title: str, unit: str, rows: Sequence[Row], value_of: Callable[[Row], float | None]
) -> Bars:
    values = [
        (row, Estimate(value, value, value), f"{figure(value)} {unit}")
        for row in _fastest(rows, MOST_BARS)
        if (value := value_of(row))
    ]
    return _bars(title, "", values)


def _bars(title: str, note: str, values: Sequence[tuple[Row, Estimate, str]]) -> Bars:
    # One wild interval must not flatten every bar.
    longest = max((min(e.high, 1.5 * e.value) for _, e, _ in values), default=1)
    bars = []
    for row, estimate, text in values:
        kind = "wrong" if row.status != "ok" else "eager" if row.is_baseline else "compiled"
        percent = Estimate(*_percents(longest, *estimate))
        bars.append(
            Bar(_label(row) + (f" ({row.status})" if kind == "wrong" else ""), text, kind, percent)
        )
    return Bars(title, note, bars)


def plot(
    title: str, note: str, axes: tuple[str, str], series: list[Series], names: Sequence[str] = ()
) -> Plot:
    """Both axes start at zero. With `names`, x counts them."""
    points = [point for each in series for point in chain(each.markers, *each.segments)]
    xs, ys = (_ticks(max((point[axis] for point in points), default=0)) for axis in (0, 1))

    def across(x: float) -> float:
        return round(100 * ((x + 0.5) / len(names) if names else x / xs[-1]), 2)

    def down(y: float) -> float:
        return round(100 - 100 * y / ys[-1], 2)

    def at(point: Point) -> Point:
        return across(point[0]), down(point[1])

    def placed(each: Series) -> Series:
        segments = [(at(start), at(end)) for start, end in each.segments]
        return Series(each.label, each.style, [*map(at, each.markers)], segments, each.captions)

    is_count = all(x % 1 == 0 for x, _ in points)
    numbers = [(x, f"{x:,g}") for x in xs if not is_count or round(x, 9) % 1 == 0]
    labels = list(enumerate(names))[:: math.ceil(len(names) / _MOST_TICKS)] if names else []
    return Plot(
        printable(title),
        printable(note),
        printable(axes[0]),
        axes[1],
        [(across(x), printable(name)) for x, name in labels or numbers],
        [(down(y), f"{y:,g}") for y in ys],
        [*map(placed, series)],
    )


def _ticks(highest: float) -> list[float]:
    """Round numbers from zero to at least `highest`."""
    highest = highest or 1
    step = next(step for step in _round_steps(highest) if highest / step <= _MOST_TICKS - 1)
    return [count * step for count in range(math.ceil(round(highest / step, 9)) + 1)]


def _round_steps(near: float) -> Iterator[float]:
    power = 10.0 ** math.floor(math.log10(near) - 1)
    return (factor * power for factor in (2, 5, 10, 20, 50))


def _fastest(rows: Sequence[Row], most: int) -> list[Row]:
    """With eager always among them."""
    timed = fastest_first(rows)
    return timed[: most - 1] + sorted(timed[most - 1 :], key=lambda row: not row.is_baseline)[:1]


def _batch(row: Row) -> int:
    batch = row.params.get("batch")
    return batch if isinstance(batch, int) and batch > 0 else 1


def _label(row: Row) -> str:
    return printable(BACKEND.cell(row) or "")


def _name(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
