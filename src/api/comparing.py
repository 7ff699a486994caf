"""Run a comparison, or a search."""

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
    from ..core.running.comparison import plan_and_run

    layers = _layers(
        config, {"backends": backends, "workload": workload, **settings}, workload_options
    )
    return _finished(*plan_and_run(layers, on_progress or (lambda _: None)))


def tune(
    workload: str | os.PathLike[str] | None = None,
    *,
    max_memory: float | None = None,
    workload_options: Mapping[str, Any] | None = None,
    config: ConfigSource | Sequence[ConfigSource] = (),
    on_progress: OnProgress | None = None,
    **settings: Any,
) -> Run:
    """Search for the fastest stack within the limits, and store it as `recipe.toml`.

    `max_memory` is in GiB. The rest is as for `compare`: `settings` such as `budget` and
    `min_psnr` are keys of `[run]`, where `backends` narrows the stages to search.
    """
    from ..core.tuning.tuner import search_and_confirm

    layers = _layers(config, {"workload": workload, **settings}, workload_options)
    return _finished(*search_and_confirm(layers, max_memory, on_progress or (lambda _: None)))


def _layers(
    config: ConfigSource | Sequence[ConfigSource],
    settings: Mapping[str, Any],
    workload_options: Mapping[str, Any] | None,
) -> list[Mapping[str, Any]]:
    from ..core.config.sources import read_file

    sources = [config] if isinstance(config, str | os.PathLike | Mapping) else config
    layers = [s if isinstance(s, Mapping) else read_file(Path(s)) for s in sources]
    return [*layers, {"run": _given(settings), "workload": _given(workload_options or {})}]


def _finished(run: Run, is_interrupted: bool) -> Run:
    if is_interrupted:
        raise Interrupted(run)
    return run


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
