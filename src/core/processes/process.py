"""Run a child under a deadline, and leave none of its descendants behind."""

import os
import select
import signal
import subprocess
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..secrets import Secrets
from .family import FAMILY_VARIABLE, kill_family
from .logs import LogWriter

_POLL_S = 0.1
_PIPE_BYTES = 2**20  # a pipe holds no more, so one read empties it


def supervise(
    command: Sequence[str],
    env: Mapping[str, str],
    log: Path,
    timeout_s: float,
    on_tick: Callable[[], None] = lambda: None,
    secrets: Secrets | None = None,
) -> int | None:
    """Return the exit status, or None if the time ran out. The last tick comes after the exit.

    The output passes through this process, so that no kill can leave a secret in the log.
    """
    family = uuid.uuid4().hex
    deadline = time.monotonic() + timeout_s
    with (
        log.open("ab") as output,
        # Its own session keeps Ctrl-C from reaching it. It stops when the pipe closes.
        subprocess.Popen(
            command,
            env={**env, FAMILY_VARIABLE: family},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as child,
    ):
        assert child.stdout
        pipe, writer = child.stdout.fileno(), LogWriter(output, secrets or Secrets())
        try:
            while (status := child.poll()) is None and time.monotonic() < deadline:
                on_tick()
                _copy_for(_POLL_S, pipe, writer)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            kill_family(family)
            writer.write(_read(pipe, 0))
            writer.finish()
    on_tick()
    return status


def _copy_for(seconds: float, pipe: int, writer: LogWriter) -> None:
    end = time.monotonic() + seconds
    while (left_s := end - time.monotonic()) > 0:
        if data := _read(pipe, left_s):
            writer.write(data)
        else:  # a pipe that the child has closed is always ready
            time.sleep(max(0, end - time.monotonic()))


def _read(pipe: int, wait_s: float) -> bytes:
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    return os.read(pipe, _PIPE_BYTES) if poller.poll(wait_s * 1000) else b""


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    hint = ", which often means that the machine ran out of memory" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"
