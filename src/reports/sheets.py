"""The tables of a report, as plain text that each format escapes and lays out in its own way."""

from collections.abc import Sequence
from dataclasses import dataclass

from .. import NewShape, Row, TargetFigures
from ..toolkit.results import KERNEL_GROUPS
from .content import (
    BACKEND,
    NOT_MEASURED,
    Column,
    counted,
    error_text,
    figure,
    printable,
    speedup_text,
    time_text,
)

_OUTSIDE = "outside all targets"
_REST = "all the rest"

_NEGLIGIBLE_SHARE = 0.02
_ROUGH = 1.1
_GROUP_TITLES = {"matmul": "matrix products"}


@dataclass(frozen=True)
class Sheet:
    """Its first column names the line."""

    title: str
    header: Sequence[str]
    is_numeric: Sequence[bool]
    lines: Sequence[Sequence[str]]


def sheet_of(columns: Sequence[Column], rows: Sequence[Row]) -> Sheet:
    header = {column.title: column.is_numeric for column in columns}
    return sheet("", header, [[column.cell(row) for column in columns] for row in rows])


def sheet(title: str, header: dict[str, bool], lines: Sequence[Sequence[str | None]]) -> Sheet:
    """`header` says of each column whether it is numeric. An empty column is left out."""
    kept = {name: i for i, name in enumerate(header) if any(line[i] for line in lines)}
    shown = [[printable(line[i] or NOT_MEASURED) for i in kept.values()] for line in lines]
    return Sheet(title, list(kept), [header[name] for name in kept], shown)


def breakdown(rows: Sequence[Row]) -> Sheet | None:
    """A target that a row does not list is part of its time outside."""
    if not (names := timed_targets(rows)):
        return None
    rows = [row for row in rows if timed_targets([row])]
    others = times_outside(rows)
    lines = [
        [
            printable(BACKEND.cell(row) or ""),
            *(_target_time(row.targets.get(name)) for name in names),
            *(figure(times[index], 4) or NOT_MEASURED for times in others.values()),
        ]
        for index, row in enumerate(rows)
    ]
    # Not by `sheet`, since a target can have the name of another column.
    header = ["backend", *map(printable, [*names, *others])]
    is_numeric = [False, *[True] * (len(header) - 1)]
    return Sheet("Where a generation's time goes, ms", header, is_numeric, lines)


def times_outside(rows: Sequence[Row]) -> dict[str, list[float | None]]:
    """By name, each row's. The last is what has no name of its own."""
    names = dict.fromkeys(name for row in rows for name in row.surroundings_ms)
    rests = [
        row.outside_targets_ms
        and max(0, row.outside_targets_ms - sum(row.surroundings_ms.values()))
        for row in rows
    ]
    named = {name: [row.surroundings_ms.get(name) for row in rows] for name in names}
    return named | {_REST if names else _OUTSIDE: rests}


def timed_targets(rows: Sequence[Row]) -> list[str]:
    names = (name for row in rows for name, target in row.targets.items() if target.in_generation)
    return list(dict.fromkeys(names))


def _target_time(target: TargetFigures | None) -> str:
    if not (target and target.in_generation):
        return NOT_MEASURED
    calls = target.calls_per_generation
    notes = [counted(calls, "call")] if calls else []
    if target.left_eager:
        notes.append("left eager")
    return f"{figure(target.in_generation.median_ms, 4)}" + (
        f" ({', '.join(notes)})" if notes else ""
    )


def diagnosis_sheets(rows: Sequence[Row], most_kernels: int) -> list[Sheet]:
    sheets = [_counts(rows), _kernel_groups(rows), _kernels(rows, most_kernels), _new_shapes(rows)]
    return [each for each in sheets if each.lines]


def _counts(rows: Sequence[Row]) -> Sheet:
    header = dict.fromkeys(("graphs", "graph breaks", "recompiles", "skipped CUDA graphs"), True)
    lines = [
        [
            BACKEND.cell(row),
            None if found.graphs is None else str(found.graphs),
            str(len(found.graph_breaks)),
            str(sum(incident.count for incident in found.recompiles)),
            str(sum(incident.count for incident in found.cuda_graph_skips)),
            ", ".join(found.eager_targets) or "none",
        ]
        for row in rows
        if (found := row.diagnosis) and not row.is_baseline
    ]
    return sheet("Compilation", {"backend": False, **header, "ran eagerly": False}, lines)


def _kernel_groups(rows: Sequence[Row]) -> Sheet:
    titles = [_GROUP_TITLES.get(group, group) for group in KERNEL_GROUPS]
    titles += ["GPU idle", "traced step", "idle in a generation", "syncs"]
    lines = [
        [
            BACKEND.cell(row),
            *(figure(profile.groups_ms.get(group)) for group in KERNEL_GROUPS),
            *map(figure, (profile.idle_ms, profile.step_ms, profile.generation_idle_ms)),
            None if profile.syncs is None else str(sum(sync.count for sync in profile.syncs)),
        ]
        for row in rows
        if (profile := row.profile)
    ]
    title = "Kernel time of a step, ms"
    if any(row.profile and row.profile.idle_ms is None for row in rows):
        title += ". On a CPU, whatever a compiler calls directly counts as rest"
    return sheet(title, {"backend": False, **dict.fromkeys(titles, True)}, lines)


def _kernels(rows: Sequence[Row], most: int) -> Sheet:
    lines = [
        [BACKEND.cell(row), figure(kernel.ms), f"{kernel.calls:g}", kernel.group, kernel.name]
        for row in rows
        for kernel in (row.profile.top_kernels[:most] if row.profile else ())
    ]
    header = {"backend": False, "ms": True, "calls": True, "group": False, "kernel": False}
    return sheet("Top kernels of a step", header, lines)


def _new_shapes(rows: Sequence[Row]) -> Sheet:
    lines = [
        [
            BACKEND.cell(row),
            name,
            _cost(row, shape),
            _lasting_cost(row) if shape is row.other_prompt_length else None,
            time_text(shape.step),
            speedup_text(shape.speedup, shape.speedup_ci95),
            error_text(shape.error),
        ]
        for row in rows
        for name, shape in row.new_shapes.items()
    ]
    header = dict.fromkeys(("backend", "at", "costs", "a later length costs"), False)
    return sheet(
        "New shapes", header | dict.fromkeys(("step ms", "step speed-up", "error"), True), lines
    )


def _cost(row: Row, shape: NewShape) -> str:
    if shape.status != "ok":
        return shape.status
    if shape.recompiled:
        return f"recompile, {figure(shape.cost_s, 2)} s"
    return _seconds(row, shape.cost_s or 0)


def _lasting_cost(row: Row) -> str | None:
    if not (row.new_length and row.pipeline):
        return None
    cost = _seconds(row, (row.new_length.median_ms - row.pipeline.median_ms) / 1000)
    is_rough = row.new_length.estimate.high > _ROUGH * row.pipeline.estimate.low
    return "unclear" if cost == "nothing" and is_rough else cost


def _seconds(row: Row, cost_s: float) -> str:
    """Beside a short generation, a tenth of a second is much."""
    time = row.pipeline or row.step
    if time and cost_s * 1000 < _NEGLIGIBLE_SHARE * time.median_ms:
        return "nothing"
    return f"{figure(cost_s, 2)} s"
