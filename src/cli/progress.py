"""Live progress on a terminal, and plain lines anywhere else."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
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
    def __init__(self, console: Console) -> None:
        self._console = console
        self._spinner = Spinner("dots")
        self._running: Progress | None = None
        self._started = 0.0

    def update(self, progress: Progress) -> None:
        if progress.message:
            speaker = f"{progress.backend}: " if progress.backend else ""
            self._console.print(Text(printable(speaker + progress.message)), soft_wrap=True)
            return
        if self._running is None:
            self._started = time.monotonic()
        self._running = None if progress.status else progress
        if progress.status or not self._console.is_interactive:
            self._console.print(self._line(progress), soft_wrap=True)

    def __rich__(self) -> Spinner | Text:
        if running := self._running:
            self._spinner.update(text=self._line(running))
            return self._spinner
        return Text()

    def _line(self, progress: Progress) -> Text:
        elapsed = timedelta(seconds=int(time.monotonic() - self._started))
        turn = f" ({progress.repeat}/{progress.repeats})" if progress.repeats > 1 else ""
        state = progress.status or progress.phase
        return Text(printable(f"{elapsed} {progress.backend}{turn}: {state}"))
