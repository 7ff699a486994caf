"""Work with stored runs. Nothing here imports torch."""

import os
from pathlib import Path

from ..core.errors import ConfigError
from ..core.results.changes import Changes, changes_between, matched_rows
from ..core.results.model import Run

RunSource = Run | str | os.PathLike[str]


def load_results(path: str | os.PathLike[str]) -> Run:
    """Read a stored run, from its folder or its `results.json`."""
    from ..core.results.store import load_run

    return load_run(Path(path))


def compare_runs(
    old: RunSource, new: RunSource | None = None, *, rows: tuple[str, str] | None = None
) -> Changes:
    """What changed from `old` to `new`. `rows` names one row of each, or two rows of `old`."""
    from ..core.results.store import pick_row

    before = _loaded(old)
    after = before if new is None else _loaded(new)
    if rows is None:
        if new is None:
            raise ConfigError("give a second run, or two rows of this one, as in --rows a,b")
        pairs = matched_rows(before.results, after.results)
        return changes_between(pairs, same_run=False, runs=(before, after))
    if isinstance(rows, str) or len(rows) != 2:
        raise ConfigError(f"rows must be a pair of names, got {rows!r}")
    first, second = pick_row(before, rows[0]), pick_row(after, rows[1])
    pair = (f"{first.label} to {second.label}", first, second)
    return changes_between([pair], same_run=new is None, runs=(before, after))


def export(run: RunSource, backend: str, to: str | os.PathLike[str]) -> None:
    """Save what a row compiled, for `optimize(pipe, saved=to)`. In a sweep, give the row's id."""
    from ..core.results.exports import export_row

    export_row(_loaded(run), backend, Path(to))


def _loaded(source: RunSource) -> Run:
    return source if isinstance(source, Run) else load_results(source)
