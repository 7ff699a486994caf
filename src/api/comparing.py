"""Run a comparison."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.progress import OnProgress
from ..core.results.model import Run

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a comparison. `run` has the rows that finished, and is stored."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run


def compare(
    backends: Sequence[str] | str | None = None,
    workload: str | os.PathLike[str] | None = None,
    *,
    workload_options: Mapping[str, Any] | None = None,
    config: ConfigSource | Sequence[ConfigSource] = (),
    on_progress: OnProgress | None = None,
    **settings: Any,
) -> Run:
    """Measure each backend in a process of its own, store the results and return them.

    `config` is a `bench.toml` or its tables, or several of those, each overriding the last.
    `settings` are keys of its `[run]` table. A backend's fault is a row's status, not an
    exception; a mistake in the arguments raises `ConfigError` before anything is measured.
    """
    from ..core.config.sources import read_file
    from ..core.running.comparison import plan_and_run

    sources = [config] if isinstance(config, str | os.PathLike | Mapping) else config
    layers = [s if isinstance(s, Mapping) else read_file(Path(s)) for s in sources]
    tables = {
        "run": _given({"backends": backends, "workload": workload, **settings}),
        "workload": _given(workload_options or {}),
    }
    run, interrupted = plan_and_run([*layers, tables], on_progress or (lambda _: None))
    if interrupted:
        raise Interrupted(run)
    return run


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
