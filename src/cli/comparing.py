"""`bench-backends compare`."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import ConfigError, compare_runs
from ..core.errors import unknown
from ..reports.changes import as_markdown, as_text

_FORMATS = ("text", "markdown")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")


def describe_changes(
    old: Path, new: Path | None, rows: str | None, thresholds: Mapping[str, Any], format_name: str
) -> tuple[str, bool]:
    """The text to show, and whether the gate fails. Any threshold switches the gate on."""
    if format_name not in _FORMATS:
        raise ConfigError(unknown("format", format_name, _FORMATS))
    names = [name.strip() for name in _COMMA_OUTSIDE_BRACKETS.split(rows)] if rows else []
    if rows is not None and len(names) != 2:
        raise ConfigError(f"--rows takes two names, as in --rows inductor,aoti; got {rows!r}")
    changes = compare_runs(old, new, rows=(names[0], names[1]) if names else None)
    is_gated = any(value is not None for value in thresholds.values())
    regressions = changes.regressions(**thresholds) if is_gated else []
    if format_name == "markdown":
        return as_markdown(changes, regressions), bool(regressions)
    return as_text(changes, regressions, shutil.get_terminal_size().columns), bool(regressions)


def parse_quality_drop(text: str | None) -> float | dict[str, float] | None:
    """`2`, or `psnr=2,ssim=0.01`."""
    if text is None:
        return None
    try:
        if "=" not in text:
            return float(text)
        pairs = (part.split("=") for part in text.split(","))
        return {name.strip().lower(): float(value) for name, value in pairs}
    except ValueError:
        raise ConfigError(
            f"--fail-quality-drop takes decibels, or a list such as psnr=2,ssim=0.01; got {text!r}"
        ) from None
