"""A job's folder, read back. It alone says what has been measured, so a run can resume from it."""

import errno
import json
import os
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..config.validation import adapter
from ..files import read_json, write_bytes, write_json
from ..protocol import EVENTS_FILE, JOB_FILE, LOG_FILE, OUTCOME_FILE, TICKET_FILE, Outcome
from ..secrets import Secrets


@dataclass(frozen=True)
class Ticket:
    """Which row a job is for, and where it ran."""

    row: str
    repeat: int
    is_warm_start: bool = False
    place: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Attempt:
    """One worker's life."""

    ticket: Ticket
    outcome: Outcome
    folder: Path
    phases_s: dict[str, float]

    @property
    def was_stopped(self) -> bool:
        return self.outcome.status in ("interrupted", "skipped")

    @property
    def met_a_full_disk(self) -> bool:
        """No fault of the backend's, so the job runs again on resuming."""
        return os.strerror(errno.ENOSPC) in (self.outcome.reason or "")


def read_ticket(folder: Path) -> Ticket:
    return Ticket(**read_json(folder / TICKET_FILE))


def read_attempt(folder: Path, secrets: Secrets, outcome: Outcome | None = None) -> Attempt:
    """First clears the folder of secrets, which a backend may have printed or raised."""
    for file in (folder / JOB_FILE, folder / OUTCOME_FILE):
        if file.exists() and (hidden := secrets.hidden_in(data := read_json(file))) != data:
            write_json(file, hidden)
    if (log := folder / LOG_FILE).exists():
        text = log.read_bytes().decode(errors="surrogateescape")
        if (hidden := secrets.hidden_in(text)) != text:
            write_bytes(log, hidden.encode(errors="surrogateescape"))
    outcome = outcome or adapter(Outcome).validate_python(read_json(folder / OUTCOME_FILE))
    return Attempt(read_ticket(folder), outcome, folder, EventLog(folder).durations())


class EventLog:
    """When each phase began."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / EVENTS_FILE
        self._reported = 0

    def new_phases(self) -> list[str]:
        phases = [phase for phase, _ in self._starts()[self._reported :]]
        self._reported += len(phases)
        return phases

    def last_phase(self) -> str:
        return self._starts()[-1][0]

    def durations(self) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for (phase, start), (_, end) in pairwise(self._starts()):
            totals[phase] += end - start
        return {phase: round(seconds, 3) for phase, seconds in totals.items()}

    def _starts(self) -> list[tuple[str, float]]:
        whole_lines = self._path.read_bytes().split(b"\n")[:-1]
        return [(event["phase"], event["time"]) for event in map(json.loads, whole_lines)]
