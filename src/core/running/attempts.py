"""A job's folder, read back. It alone says what has been measured, so a run can resume from it."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import FiniteFloat, ValidationError

from ..config.validation import adapter
from ..files import read_json
from ..protocol import EVENTS_FILE, METADATA_FILE, OUTCOME_FILE, Outcome
from ..results.store import as_damage_to
from ..secrets import Secrets


@dataclass(frozen=True)
class JobMetadata:
    """Which row a job is for, and where it ran."""

    row: str
    repeat: int
    is_warm_start: bool = False
    place: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Attempt:
    """One worker's life."""

    metadata: JobMetadata
    outcome: Outcome
    folder: Path
    phases_s: dict[str, float]

    @property
    def was_stopped(self) -> bool:
        return self.outcome.status in ("interrupted", "skipped")

    def deserves_another_try(self, timeout_s: float) -> bool:
        """On resuming. A warm start cannot have one, since the caches that it needs are gone."""
        outcome = self.outcome
        has_more_time = outcome.timeout_s is not None and timeout_s > outcome.timeout_s
        return bool(outcome.machine_limit or has_more_time) and not self.metadata.is_warm_start


def read_metadata(folder: Path) -> JobMetadata:
    with as_damage_to(folder / METADATA_FILE):
        metadata: JobMetadata = adapter(JobMetadata).validate_python(
            read_json(folder / METADATA_FILE)
        )
    return metadata


def read_attempt(folder: Path, secrets: Secrets, outcome: Outcome | None = None) -> Attempt:
    """Raises `BenchError` if its metadata or its outcome is damaged."""
    if outcome is None:
        with as_damage_to(folder / OUTCOME_FILE):
            data = read_json(folder / OUTCOME_FILE)
            json.dumps(data, allow_nan=False)
            outcome = adapter(Outcome).validate_python(secrets.hidden_in_data(data))
    events = EventLog(folder)
    phases_s = events.durations()
    if events.is_damaged:
        outcome.warnings.append(f"its {EVENTS_FILE} is damaged, so phases_s is incomplete")
    return Attempt(read_metadata(folder), outcome, folder, phases_s)


@dataclass
class _Event:
    phase: str
    time: FiniteFloat


class EventLog:
    """When each phase began. No figure rests on it, so damage costs only the lines it hits."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / EVENTS_FILE
        self._reported = 0
        self.is_damaged = False

    def new_phases(self) -> list[str]:
        phases = [phase for phase, _ in self._starts()[self._reported :]]
        self._reported += len(phases)
        return phases

    def last_phase(self) -> str:
        return starts[-1][0] if (starts := self._starts()) else "an unknown phase"

    def durations(self) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for (phase, start), (_, end) in pairwise(self._starts()):
            totals[phase] += end - start
        return {phase: round(seconds, 3) for phase, seconds in totals.items()}

    def _starts(self) -> list[tuple[str, float]]:
        starts = []
        try:
            whole_lines = self._path.read_bytes().split(b"\n")[:-1]
        except OSError:
            whole_lines = []
        for line in whole_lines:
            with suppress(ValidationError):
                event = adapter(_Event).validate_json(line)
                starts.append((event.phase, event.time))
        self.is_damaged = not starts or len(starts) < len(whole_lines)
        return starts
