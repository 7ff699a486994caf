"""A run as CSV: one line for each row, in plain numbers."""

import csv
from io import StringIO
from typing import Any

from ..core.results.model import Row, Run, Timing
from .content import printable

_FORMULA_STARTS = ("=", "+", "-", "@")
_NAMES = ("id", "workload", "backend", "use", "status", "reason", "lossy", "repeats")
_FIGURES = (
    "compile_s",
    "warm_start_s",
    "break_even_generations",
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
    low, high = row.speedup_ci95 or (None, None)
    return {
        **{name: getattr(row, name) for name in _NAMES},
        **_timing("step", row.step),
        **{"speedup": row.speedup, "speedup_low": low, "speedup_high": high},
        **_timing("generation", row.pipeline),
        **{name: getattr(row, name) for name in _FIGURES},
        **{name: row.environment.get(name) for name in ("device", "torch", "host")},
        **{f"params.{name}": value for name, value in (row.params | row.case).items()},
        **{f"options.{name}": value for name, value in row.swept.items()},
        "warnings": "; ".join(row.warnings),
    }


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
