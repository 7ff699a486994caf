"""What a report says, as plain text that each format escapes and lays out in its own way."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..core.results import Row, Run, Timing
from ..core.verdict import ties_with_baseline

NOT_MEASURED = "-"
_PACKAGES = ("torch", "diffusers", "transformers")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Column:
    title: str
    cell: Callable[[Row], str | None]
    is_numeric: bool = True


def printable(text: str) -> str:
    """One line that cannot steer a terminal."""
    return _CONTROL.sub(lambda found: " " if found[0].isspace() else ascii(found[0])[1:-1], text)


def heading(run: Run) -> str:
    """What ran, and where."""
    row = next((row for row in run.results if row.model or row.environment), run.results[0])
    params, environment = row.params, row.environment
    facts = [
        f"{params['width']}x{params['height']}"
        if params.get("width") and params.get("height")
        else "",
        f"{params['steps']} steps" if params.get("steps") else "",
        f"batch {params['batch']}" if params.get("batch") else "",
        params["dtype"],
        row.model.get("summary"),
        f"{_si(row.flops)}FLOP a step" if row.flops else "",
    ]
    software = "" if _differs(run.results, "torch") else f", torch {environment.get('torch')}"
    place = f" {environment['device']}{software}." if environment else ""
    return printable(f"{row.workload}: {', '.join(filter(None, facts))}.{place}")


def identity_columns(rows: Sequence[Row]) -> list[Column]:
    """The backend, and the versions that are not the same in every row."""

    def version_of(package: str) -> Column:
        return Column(package, lambda row: row.environment.get(package), is_numeric=False)

    return [BACKEND, *(version_of(package) for package in _PACKAGES if _differs(rows, package))]


def cells(columns: Sequence[Column], rows: Sequence[Row]) -> dict[Column, list[str]]:
    """The columns in which anything was measured."""
    table = {column: [column.cell(row) for row in rows] for column in columns}
    return {
        column: [printable(value or NOT_MEASURED) for value in values]
        for column, values in table.items()
        if any(values)
    }


def remarks(run: Run) -> Iterator[tuple[str, Row | None]]:
    """Why rows are not ok, each with its row, then the warnings."""
    for row in run.results:
        if row.reason:
            yield printable(f"{row.backend} ({row.status}): {row.reason}"), row
    affected: dict[str, list[str]] = {}
    for row in run.results:
        for warning in row.warnings:
            affected.setdefault(warning, []).append(row.backend)
    for warning, backends in affected.items():
        yield printable(f"Warning ({', '.join(backends)}): {warning}"), None
    for warning in run.warnings:
        yield printable(f"Warning: {warning}"), None


def _differs(rows: Sequence[Row], package: str) -> bool:
    return len({row.environment.get(package) for row in rows if row.environment}) > 1


def _si(value: float) -> str:
    for power, prefix in ((15, "P"), (12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if value >= 10**power:
            return f"{value / 10**power:.3g} {prefix}"
    return f"{value:g} "


def _figure(value: float | None, digits: int = 3) -> str | None:
    """At least `digits` significant digits, and never an exponent for a large number."""
    if value is None:
        return None
    return f"{value:.0f}" if value >= 10 ** (digits - 1) or not value else f"{value:#.{digits}g}"


def _time(timing: Timing | None, unit_ms: float = 1) -> str | None:
    if timing is None:
        return None
    width = timing.estimate.relative_half_width
    spread = f"{max(width, 0.001):.1%}" if width < 0.1 else f"{width:.0%}"
    return f"{_figure(timing.median_ms / unit_ms, 4)} ±{spread}"


def _speedup(row: Row) -> str | None:
    if row.speedup is None or row.speedup_ci95 is None:
        return None
    if row.is_baseline:
        return "1.00x"
    low, high = row.speedup_ci95
    tie = " tie" if ties_with_baseline(row) else ""
    return f"{row.speedup:.2f}x ±{max((high - low) / 2, 0.01):.2f}{tie}"


def _break_even(row: Row) -> str | None:
    if row.is_baseline or row.status != "ok":
        return None
    return str(row.break_even_generations or "never")


def _error(row: Row) -> str | None:
    if row.error is None:
        return None
    return f"{row.error:.4f}" if row.error >= 0.001 else f"{row.error:.1e}" if row.error else "0"


def _tflops(row: Row) -> str | None:
    share = f" ({row.peak_share:.0%})" if row.peak_share else ""
    return f"{_figure(row.tflops)}{share}" if row.tflops else None


def _gib(row: Row) -> str | None:
    return _figure(row.peak_memory_bytes and row.peak_memory_bytes / 2**30)


BACKEND = Column("backend", lambda row: row.backend + " (lossy)" * row.lossy, is_numeric=False)
SPEED = (
    Column("status", lambda row: row.status, is_numeric=False),
    Column("step ms", lambda row: _time(row.step)),
    Column("speed-up", _speedup),
    Column("generation s", lambda row: _time(row.pipeline, unit_ms=1000)),
    Column("TFLOP/s", _tflops),
)
COST = (
    Column("compile s", lambda row: None if row.is_baseline else _figure(row.compile_s)),
    Column("warm start s", lambda row: _figure(row.warm_start_s)),
    Column("pays off after", _break_even),
    Column("peak GiB", _gib),
    Column("J a step", lambda row: _figure(row.energy_j)),
    Column("error", _error),
    Column("PSNR dB", lambda row: "same" if row.image_identical else _figure(row.psnr_db)),
)
