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
    timed = {row.id for row in run.results if row.step}
    for each in run.tuning.contributions if run.tuning else ():
        if not {each.without, each.added} <= timed:
            raise ValueError(f"it lacks the rows that show what {each.stage} contributes")


def _flaw(row: Row) -> str | None:
    sides = [side for side in (row, row.baseline) if side]
    targets = [target for side in sides for target in side.targets.values()]
    timings = [timing for side in sides for timing in (side.step, side.pipeline, side.new_length)]
    timings += [target.in_generation for target in targets]
    timings += [shape.step for shape in row.new_shapes.values()]
    figures = [value for t in timings if t for value in (*t.estimate, *t.repeat_medians_ms)]
    figures += [*(row.speedup_ci95 or ()), *(row.pipeline_speedup_ci95 or ())]
    figures += [v for v in (row.speedup, row.pipeline_speedup, row.drift) if v is not None]
    figures += row.eager_step_ms
    if min(figures, default=1) <= 0:
        return "a figure that is not above zero"
    amounts = [row.compile_s, row.pipeline_flops, *(side.outside_targets_ms for side in sides)]
    amounts += [ms for side in sides for ms in side.surroundings_ms.values()]
    amounts += [target.calls_per_generation for target in targets]
    if any(amount and amount < 0 for amount in amounts):
        return "a figure that is below zero"
    if (row.pipeline_speedup is None) != (row.pipeline_speedup_ci95 is None):
        return "only one of pipeline_speedup and its interval"
    timed = filter(None, (target.in_generation for target in row.targets.values()))
    if row.status == "ok" and len({len(timing.samples_ms) for timing in timed}) > 1:
        return "targets that were timed in different generations"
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
