"""What a report format may want beyond a `Run`'s own fields. Imports no torch."""

from collections.abc import Mapping
from typing import Any

from ..core.errors import BenchError
from ..core.planning.stacks import Stack
from ..core.processes import logs
from ..core.registry import Registry
from ..core.results.model import KERNEL_GROUPS, RECIPE_FILE, Row, Run, labelled
from ..core.results.ranking import fastest_first, request_ms, winner
from ..core.results.repeat import REPEAT_FILE, repeat_command, repeat_config
from ..core.results.standing import (
    Standing,
    compare_rows,
    generation_vs_eager,
    pipeline_speedup,
    step_speedup,
    step_vs_eager,
    targets_vs_eager,
)
from ..core.results.stats import Estimate
from ..core.results.store import JOBS_FOLDER, PAGE_FILE, as_json, file_of
from ..core.results.tuning import best_trade_offs, closeness
from ..core.secrets import Secrets

__all__ = [
    "JOBS_FOLDER",
    "KERNEL_GROUPS",
    "PAGE_FILE",
    "RECIPE_FILE",
    "REPEAT_FILE",
    "Estimate",
    "Standing",
    "as_json",
    "best_trade_offs",
    "closeness",
    "compare_rows",
    "fastest_first",
    "file_of",
    "generation_vs_eager",
    "labelled",
    "log_end",
    "optimize_options",
    "pipeline_speedup",
    "repeat_command",
    "repeat_config",
    "request_ms",
    "step_speedup",
    "step_vs_eager",
    "targets_vs_eager",
    "winner",
]


def log_end(run: Run, row: Row) -> str:
    """The end of a row's log, without secrets. Empty if the run's folder does not hold it."""
    log = file_of(run, row.log)
    return Secrets().hidden_in(logs.log_end(log)) if log and log.is_file() else ""


def optimize_options(row: Row) -> Mapping[str, Any]:
    """The fewest options with which `optimize` does what this row did.

    All are given for a plugin that is not installed here, whose defaults are unknown.
    """
    try:
        return Stack.named(row.use, Registry()).with_options(row.options, row.use).arguments
    except BenchError:
        return {name: value for name, value in row.options.items() if value is not None}
