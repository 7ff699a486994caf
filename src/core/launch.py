"""Run one job in a worker, follow its phases, and say how it ended."""

import json
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path

from pydantic import TypeAdapter

from .files import write_json
from .process import describe_exit, supervise
from .protocol import EVENTS_FILE, FIRST_PHASE, JOB_FILE, LOG_FILE, OUTCOME_FILE, Job, Outcome
from .sandbox import Sandbox

WORKER_MODULE = f"{__package__}.worker"


@dataclass(frozen=True)
class Attempt:
    """One worker's life."""

    outcome: Outcome
    folder: Path
    phases_s: dict[str, float]


def launch(
    job: Job, folder: Path, box: Sandbox, timeout_s: float, on_phase: Callable[[str], None]
) -> Attempt:
    """Ctrl-C ends the worker and gives an `interrupted` outcome."""
    folder.mkdir()
    write_json(folder / JOB_FILE, asdict(job))
    phases = _PhaseLog(folder / EVENTS_FILE, on_phase)
    command = [box.python, "-m", WORKER_MODULE, "job", str(folder.absolute())]
    try:
        status = supervise(command, box.env, folder / LOG_FILE, timeout_s, phases.follow)
        phases.follow()
        outcome = _read_outcome(folder, status, phases.current, timeout_s)
    except KeyboardInterrupt:
        outcome = Outcome(status="interrupted", reason=f"interrupted during {phases.current}")
    except OSError as error:
        outcome = Outcome(status="failed", reason=f"the worker could not be run: {error}")
    return Attempt(outcome, folder, phases.durations())


def _read_outcome(folder: Path, status: int | None, phase: str, timeout_s: float) -> Outcome:
    if (folder / OUTCOME_FILE).exists():
        return TypeAdapter(Outcome).validate_json((folder / OUTCOME_FILE).read_bytes())
    if status is None:
        reason = f"still in {phase} after {timeout_s:g} s; raise --timeout if it needs longer"
        return Outcome(status="timeout", reason=reason)
    return Outcome(status="failed", reason=f"the worker {describe_exit(status)} during {phase}")


class _PhaseLog:
    """Follows the worker's events. Both processes read the same monotonic clock."""

    def __init__(self, path: Path, on_phase: Callable[[str], None]) -> None:
        path.touch()
        self._path = path
        self._on_phase = on_phase
        self._bytes_read = 0
        self._starts: list[tuple[str, float]] = []
        self._begin(FIRST_PHASE, time.monotonic())

    @property
    def current(self) -> str:
        return self._starts[-1][0]

    def follow(self) -> None:
        for line in self._path.read_bytes()[self._bytes_read :].splitlines(keepends=True):
            if line.endswith(b"\n"):
                self._bytes_read += len(line)
                event = json.loads(line)
                self._begin(event["phase"], event["time"])

    def durations(self) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for (phase, start), (_, end) in pairwise([*self._starts, ("", time.monotonic())]):
            totals[phase] += end - start
        return {phase: round(seconds, 3) for phase, seconds in totals.items()}

    def _begin(self, phase: str, start: float) -> None:
        self._starts.append((phase, start))
        self._on_phase(phase)
