"""A run as CSV: one line for each row, in plain numbers."""

import csv
from io import StringIO
from typing import Any

from .. import Row, Run, Timing
from .content import printable

_FORMULA_STARTS = ("=", "+", "-", "@")
_NAMES = ("id", "workload", "backend", "use", "status", "reason", "lossy", "repeats")
_FIGURES = (
    "compile_s",
    "warm_start_s",
    "break_even_generations",
    "pipeline_flops",
    "flops",
    "tflops",
    "peak_memory_bytes",
    "power_w",
    "energy_j",
    "error",
    "psnr_db",
)


def render(run: Run) -> str:
    records = [_record(row) for row in run.results]
    titles = list(dict.fromkeys(title for record in records for title in record))
    text = StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, titles))
    writer.writerows([_cell(record.get(title)) for title in titles] for record in records)
    return text.getvalue()


def _record(row: Row) -> dict[str, Any]:
    return {
        **{name: getattr(row, name) for name in _NAMES},
        **_timing("generation", row.pipeline),
        **_speedup("pipeline_speedup", row.pipeline_speedup, row.pipeline_speedup_ci95),
        **_timing("step", row.step),
        **_speedup("speedup", row.speedup, row.speedup_ci95),
        "outside_targets_ms": row.outside_targets_ms,
        **{name: getattr(row, name) for name in _FIGURES},
        **{name: row.environment.get(name) for name in ("device", "torch", "host")},
        **{f"params.{name}": value for name, value in (row.params | row.case).items()},
        **{f"options.{name}": value for name, value in row.swept.items()},
        "warnings": "; ".join(row.warnings),
        "drift": row.drift,
        **(_timing("new_length", row.new_length) if row.new_length else {}),
        **_targets(row),
        **({} if row.skipped_share is None else {"skipped_share": row.skipped_share}),
        **{
            f"quality.{name}.{kind}": getattr(score, kind)
            for name, score in (row.quality.scores.items() if row.quality else ())
            for kind in ("worst", "mean")
        },
    }


def _speedup(
    name: str, value: float | None, interval: tuple[float, float] | None
) -> dict[str, float | None]:
    low, high = interval or (None, None)
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def _targets(row: Row) -> dict[str, float | None]:
    cells: dict[str, float | None] = {}
    for name, target in row.targets.items():
        if target.in_generation:
            cells[f"targets.{name}.in_generation_ms"] = target.in_generation.median_ms
            cells[f"targets.{name}.calls_per_generation"] = target.calls_per_generation
    return cells


def _timing(name: str, timing: Timing | None) -> dict[str, float | None]:
    titles = [f"{name}{kind}_ms" for kind in ("", "_low", "_high", "_mean")]
    values = (*timing.estimate, timing.mean_ms) if timing else [None] * len(titles)
    return dict(zip(titles, values, strict=True))


def _cell(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if value is None or isinstance(value, int | float):
        return value
    text = printable(str(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
