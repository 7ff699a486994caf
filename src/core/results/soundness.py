"""What a stored run must satisfy beyond its types, for reports to rely on it."""

from dataclasses import dataclass, field
from typing import Any

from ..config.validation import adapter
from .model import Row, Run


def require_sound(run: Run) -> None:
    """Raises ValueError, or pydantic's subclass of it."""
    if not run.results:
        raise ValueError("it has no rows")
    free_tables = {"config": run.config, "results": [vars(row) for row in run.results]}
    adapter(_FreeTables).validate_python(free_tables)
    for row in run.results:
        if flaw := _flaw(row):
            raise ValueError(f"{row.label} has {flaw}")


def _flaw(row: Row) -> str | None:
    timings = [t for side in (row, row.baseline) if side for t in (side.step, side.pipeline)]
    timings += [resize.step for resize in row.resizes]
    figures = [value for t in timings if t for value in (*t.estimate, *t.repeat_medians_ms)]
    figures += [*(row.speedup_ci95 or ()), *([] if row.speedup is None else [row.speedup])]
    if min(figures, default=1) <= 0 or (row.compile_s or 0) < 0:
        return "a figure that is not above zero"
    return "no step time, though it is ok" if row.status == "ok" and not row.step else None


# Of tables that may hold anything, the keys that reports read.


@dataclass
class _Settings:
    workload: str | None = None
    backends: list[str] | None = None


@dataclass
class _Variant:
    use: str
    options: dict[str, Any]
    env: dict[str, None]


@dataclass
class _Config:
    run: _Settings = field(default_factory=_Settings)
    workload: dict[str, Any] = field(default_factory=dict)
    sweep: dict[str, Any] = field(default_factory=dict)
    backends: dict[str, _Variant] = field(default_factory=dict)


@dataclass
class _Environment:
    torch: str = ""
    diffusers: str = ""
    transformers: str = ""
    variables: list[str] = field(default_factory=list)
    own_variables: dict[str, str] = field(default_factory=dict)


@dataclass
class _Row:
    environment: _Environment


@dataclass
class _FreeTables:
    config: _Config
    results: list[_Row]
