"""Run a child under a deadline, and leave none of its descendants behind."""

import os
import signal
import subprocess
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from .family import FAMILY_VARIABLE, kill_family

_POLL_S = 0.1


def supervise(
    command: Sequence[str],
    env: Mapping[str, str],
    log: Path,
    timeout_s: float,
    on_tick: Callable[[], None] = lambda: None,
) -> int | None:
    """Return the exit status, or None if the time ran out. The last tick comes after the exit."""
    family = uuid.uuid4().hex
    deadline = time.monotonic() + timeout_s
    with (
        log.open("ab") as output,
        # Its own session keeps Ctrl-C from reaching it. It stops when the pipe closes.
        subprocess.Popen(
            command,
            env={**env, FAMILY_VARIABLE: family},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as child,
    ):
        try:
            while True:
                status = child.poll()
                on_tick()
                if status is not None or time.monotonic() >= deadline:
                    return status
                time.sleep(_POLL_S)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            kill_family(family)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    hint = ", which often means that the machine ran out of memory" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"


def last_line(log: Path) -> str:
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
    return lines[-1].strip() if lines else ""
