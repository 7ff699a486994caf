"""The comparison, as the command line runs it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from .. import Interrupted, Run, compare
from ..core.config.sources import read_assignment, read_file
from ..reports.terminal import render_plan, show
from .progress import progress_display


def run_comparison(
    file: Path | None,
    assignments: Sequence[str],
    settings: Mapping[str, Any],
    workload_options: Mapping[str, Any],
) -> Run:
    """Only the report goes to standard output."""
    config = [read_file(file), *map(read_assignment, assignments)]
    try:
        with progress_display(Console(stderr=True)) as on_progress:
            run = compare(
                config=config,
                workload_options=workload_options,
                on_progress=on_progress,
                **settings,
            )
    except Interrupted as stop:
        show(stop.run, Console())
        raise
    console = Console()
    if run.folder:
        show(run, console)
    else:
        print(render_plan(run, console.width), end="")
    return run
