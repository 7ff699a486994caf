"""Tell the parent what the worker is doing."""

import json
import time
from pathlib import Path

from ..protocol import EVENTS_FILE, FIRST_PHASE


class Phases:
    """A phase lasts until the next begins, so together they account for every second."""

    def __init__(self, folder: Path) -> None:
        self.current = FIRST_PHASE
        self._path = folder / EVENTS_FILE

    def begin(self, phase: str) -> None:
        if phase != self.current:
            self.current = phase
            with self._path.open("a", encoding="utf-8") as events:
                events.write(json.dumps({"phase": phase, "time": time.monotonic()}) + "\n")
