"""Live progress on a terminal, and plain lines anywhere else."""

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
    """One line for each worker that is running."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._running: dict[str | None, tuple[Progress, float, Spinner]] = {}

    def update(self, progress: Progress) -> None:
        if progress.message:
            speaker = f"{progress.backend}: " if progress.backend else ""
            self._console.print(Text(printable(speaker + progress.message)), soft_wrap=True)
            return
        fresh = (progress, time.monotonic(), Spinner("dots"))
        _, started, spinner = self._running.get(progress.backend, fresh)
        self._running[progress.backend] = (progress, started, spinner)
        if progress.status:
            del self._running[progress.backend]
        if progress.status or not self._console.is_interactive:
            self._console.print(_line(progress, started), soft_wrap=True)

    def __rich__(self) -> Group:
        running = list(self._running.values())
        for progress, started, spinner in running:
            spinner.update(text=_line(progress, started))
        return Group(*(spinner for _, _, spinner in running))


def _line(progress: Progress, started: float) -> Text:
    elapsed = timedelta(seconds=int(time.monotonic() - started))
    turn = f" ({progress.repeat}/{progress.repeats})" if progress.repeats > 1 else ""
    state = progress.status or progress.phase
    return Text(printable(f"{elapsed} {progress.backend}{turn}: {state}"))
