"""Live progress on a terminal, and plain lines anywhere else."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from ..core.progress import OnProgress, Progress
from ..reports.content import printable


@contextmanager
def progress_display(console: Console) -> Iterator[OnProgress]:
    display = _Display(console)
    if not console.is_interactive:
        yield display.update
        return
    with Live(display, console=console, transient=True, refresh_per_second=4):
        yield display.update


class _Display:
    """One line for each worker that is running, and one for the whole run."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._running: dict[str | None, tuple[Progress, float, Spinner]] = {}
        self._latest = Progress(), 0.0

    def update(self, progress: Progress) -> None:
        if progress.message:
            speaker = f"{progress.backend}: " if progress.backend else ""
            self._console.print(Text(printable(speaker + progress.message)), soft_wrap=True)
            return
        self._latest = progress, time.monotonic()
        fresh = (progress, time.monotonic(), Spinner("dots"))
        _, started, spinner = self._running.get(progress.backend, fresh)
        self._running[progress.backend] = (progress, started, spinner)
        if progress.status:
            del self._running[progress.backend]
        if progress.status or not self._console.is_interactive:
            has_outlook = progress.status and progress.done and not self._console.is_interactive
            outlook = f" ({_outlook(progress, 0)})" if has_outlook else ""
            self._console.print(_line(progress, started) + outlook, soft_wrap=True)

    def __rich__(self) -> Group:
        running = list(self._running.values())
        for progress, started, spinner in running:
            spinner.update(text=_line(progress, started))
        latest, since = self._latest
        outlook = [Text(_outlook(latest, time.monotonic() - since), "dim")]
        is_measuring = bool(running and (latest.total or latest.left_s))
        return Group(*(spinner for _, _, spinner in running), *outlook * is_measuring)


def _outlook(progress: Progress, age_s: float) -> str:
    text = (
        f"{progress.done} of {progress.total} done" if progress.total else f"{progress.done} done"
    )
    if progress.left_s is None or progress.done == progress.total:
        return text
    left_s = max(1, progress.left_s - age_s)
    left = f"{left_s / 60:.0f} min" if left_s > 90 else f"{math.ceil(left_s / 10) * 10} s"
    return f"{text}, {'about' if progress.total else 'at most'} {left} left"


def _line(progress: Progress, started: float) -> Text:
    elapsed = timedelta(seconds=int(time.monotonic() - started))
    turn = f" ({progress.repeat}/{progress.repeats})" if progress.repeats > 1 else ""
    state = progress.status or progress.phase
    return Text(printable(f"{elapsed} {progress.backend}{turn}: {state}"))
