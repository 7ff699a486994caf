"""Run one job in a worker, follow its phases, and say how it ended."""

import os
import signal
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from ..errors import BenchError
from ..files import draft_of, write_json
from ..machine_limits import FULL_DISKS, limit_named_in
from ..processes.logs import log_end
from ..processes.process import describe_exit
from ..processes.workers import Worker
from ..protocol import (
    FIRST_PHASE,
    JOB_FILE,
    LOG_FILE,
    METADATA_FILE,
    OUTCOME_FILE,
    Job,
    Outcome,
    log_phase,
)
from ..results.model import Status
from .attempts import Attempt, EventLog, JobMetadata, read_attempt

_LAST_WORDS_BYTES = 2**14  # with room for the stacks that a crash prints after them


class Stopped(Exception):
    """Ends a job from outside. The job then counts as never run."""

    def __init__(self, status: Status, reason: str) -> None:
        self.status, self.reason = status, reason


def launch(
    job: Job,
    metadata: JobMetadata,
    folder: Path,
    worker: Worker,
    timeout_s: float,
    on_phase: Callable[[str], None],
    check: Callable[[], None],
) -> Attempt:
    """`check` is called ten times a second, and raises `Stopped` to end the worker."""
    box = worker.box
    with draft_of(folder) as draft:
        write_json(draft / JOB_FILE, box.secrets.hidden_in_data(asdict(job)))
        write_json(draft / METADATA_FILE, asdict(metadata))
        draft.rename(folder)
    events = EventLog(folder)
    log_phase(folder, FIRST_PHASE)

    def tick() -> None:
        for phase in events.new_phases():
            on_phase(phase)
        check()

    try:
        status = worker.run(asdict(job), folder, timeout_s, tick)
        fault = _fault(status, events.last_phase(), timeout_s, folder / LOG_FILE)
    except Stopped as stop:
        if not (folder / OUTCOME_FILE).exists():
            outcome = Outcome(
                status=stop.status, reason=f"{stop.reason} during {events.last_phase()}"
            )
            return read_attempt(folder, box.secrets, outcome)
    except (FileNotFoundError, PermissionError) as error:
        fault = Outcome(status="failed", reason=f"the worker could not be run: {error}")
    log_phase(folder, "")
    if not (folder / OUTCOME_FILE).exists():
        write_json(folder / OUTCOME_FILE, asdict(fault))
    try:
        attempt = read_attempt(folder, box.secrets)
    except BenchError as error:
        # In place of the damaged one, so that resuming finds this row failed too.
        write_json(folder / OUTCOME_FILE, asdict(Outcome(status="failed", reason=str(error))))
        attempt = read_attempt(folder, box.secrets)
    if number := FULL_DISKS.get(attempt.outcome.machine_limit):
        raise OSError(number, os.strerror(number))
    return attempt


def _fault(status: int | None, phase: str, timeout_s: float, log: Path) -> Outcome:
    """What to report if the worker left no outcome of its own."""
    if status is None:
        reason = f"still in {phase} after {timeout_s:g} s; raise --timeout if it needs longer"
        return Outcome(status="timeout", reason=reason, timeout_s=timeout_s)
    reason = f"the worker {describe_exit(status)} during {phase}"
    if status == -signal.SIGKILL:
        return Outcome(status="failed", reason=reason, machine_limit="memory")
    # Native code that cannot get memory or a thread says so, and ends the process.
    limit = limit_named_in(log_end(log, _LAST_WORDS_BYTES)) if status and log.exists() else None
    return Outcome(status="failed", reason=reason, machine_limit=limit)
