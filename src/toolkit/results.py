"""What a report format may want beyond a `Run`'s own fields. Imports no torch."""

from collections.abc import Mapping
from typing import Any

from ..core.errors import BenchError
from ..core.planning.stacks import Stack
from ..core.processes import logs
from ..core.registry import Registry
from ..core.results.comparison import (
    Comparison,
    compare_generations,
    compare_rows,
    generation_vs_eager,
    pipeline_speedup,
    row_vs_eager,
    step_speedup,
    step_vs_eager,
    targets_vs_eager,
)
from ..core.results.figures import KERNEL_GROUPS
from ..core.results.model import (
    CUT_SHORT,
    RECIPE_FILE,
    Row,
    Run,
    Tuning,
    labelled,
)
from ..core.results.ranking import eager_row, fastest_first, rankable, request_ms, winner
from ..core.results.repeat import REPEAT_FILE, repeat_command, repeat_config
from ..core.results.stats import Estimate
from ..core.results.store import JOBS_FOLDER, PAGE_FILE, as_json, file_of
from ..core.results.tuning import best_trade_offs, closeness, confirmations_of, fits
from ..core.results.verdict import competitors, eager_steps_ms
from ..core.secrets import Secrets

__all__ = [
    "CUT_SHORT",
    "JOBS_FOLDER",
    "KERNEL_GROUPS",
    "PAGE_FILE",
    "RECIPE_FILE",
    "REPEAT_FILE",
    "Comparison",
    "Estimate",
    "Tuning",
    "as_json",
    "best_trade_offs",
    "closeness",
    "compare_generations",
    "compare_rows",
    "competitors",
    "confirmations_of",
    "eager_row",
    "eager_steps_ms",
    "fastest_first",
    "file_of",
    "fits",
    "generation_vs_eager",
    "labelled",
    "log_end",
    "optimize_options",
    "pipeline_speedup",
    "rankable",
    "repeat_command",
    "repeat_config",
    "request_ms",
    "row_vs_eager",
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
