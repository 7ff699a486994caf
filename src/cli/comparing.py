"""`bench-backends compare`."""

import math
import re
import shutil
from pathlib import Path

from .. import ConfigError, compare_runs
from ..core.errors import unknown
from ..reports.changes import as_markdown, as_text

_FORMATS = ("text", "markdown")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")


def describe_changes(
    old: Path, new: Path | None, rows: str | None, fail_above: float | None, format_name: str
) -> tuple[str, bool]:
    """The text to show, and whether the gate fails."""
    if format_name not in _FORMATS:
        raise ConfigError(unknown("format", format_name, _FORMATS))
    if fail_above is not None and not 0 <= fail_above < math.inf:
        raise ConfigError(f"--fail-above must be a percentage from 0 up, got {fail_above}")
    names = [name.strip() for name in _COMMA_OUTSIDE_BRACKETS.split(rows)] if rows else []
    if rows is not None and len(names) != 2:
        raise ConfigError(f"--rows takes two names, as in --rows inductor,aoti; got {rows!r}")
    changes = compare_runs(old, new, rows=(names[0], names[1]) if names else None)
    regressions = [] if fail_above is None else changes.regressions(fail_above)
    if format_name == "markdown":
        return as_markdown(changes, regressions), bool(regressions)
    return as_text(changes, regressions, shutil.get_terminal_size().columns), bool(regressions)
