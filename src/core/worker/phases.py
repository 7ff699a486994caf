"""Tell the parent what the worker is doing."""

from pathlib import Path

from ..protocol import FIRST_PHASE, log_phase


class Phases:
    """A phase lasts until the next begins, so together they account for every second."""

    def __init__(self, folder: Path) -> None:
        self.current = FIRST_PHASE
        self._folder = folder

    def begin(self, phase: str) -> None:
        if phase != self.current:
            self.current = phase
            log_phase(self._folder, phase)
