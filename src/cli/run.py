"""The comparison, as the command line runs it."""

from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from ..core.config import parse_config
from ..core.config_sources import read_assignment, read_file
from ..core.planning import make_plan
from ..core.registry import Registry
from ..core.results import Run
from ..core.runner import Runner
from ..core.store import claim_folder
from ..core.validation import merge
from ..reports.content import printable
from ..reports.terminal import show
from .progress import progress_display


def run_comparison(
    file: Path | None, assignments: Sequence[str], flags: Mapping[str, Mapping[str, Any]]
) -> tuple[Run, bool]:
    """Returns the run, and whether it was interrupted. Only its report goes to standard output."""
    given = {
        table: {key: value for key, value in values.items() if value is not None}
        for table, values in flags.items()
    }
    layers = [read_file(file), *map(read_assignment, assignments)]
    layers += [{table: values} for table, values in given.items() if values]
    plan = make_plan(parse_config(reduce(merge, layers)), Registry())
    folder = claim_folder(Path(plan.settings.out) if plan.settings.out else None)

    errors = Console(stderr=True)
    names = ", ".join(contender.name for contender in plan.contenders)
    for line in (*plan.choices, f"Running {names} on {plan.device}."):
        errors.print(Text(printable(line)), soft_wrap=True)
    with progress_display(errors, plan.settings.repeats) as on_progress:
        runner = Runner(plan, folder, on_progress)
        run = runner.run()
    errors.print()
    show(run, Console(), folder)
    return run, runner.interrupted
