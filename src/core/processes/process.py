"""Run a child under a deadline, and leave none of its descendants behind."""

import os
import select
import signal
import subprocess
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from ..protocol import FAMILY_VARIABLE
from ..secrets import Secrets
from .family import kill_family
from .logs import LogWriter

_POLL_S = 0.1
_PIPE_BYTES = 2**20  # a pipe holds no more, so one read empties it


class Child:
    """Its output passes through this process, so that no kill can leave a secret in the log."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        self._family, self._resources = uuid.uuid4().hex, ExitStack()
        # Its own session keeps Ctrl-C from reaching it. It stops when the pipe closes.
        self._process = self._resources.enter_context(
            subprocess.Popen(
                command,
                env={**env, FAMILY_VARIABLE: self._family},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        )
        self._is_killed = False

    def wake(self) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `supervise` says how it ended
            os.write(self._process.stdin.fileno(), b"\n")

    def supervise(
        self, log: Path, timeout_s: float, on_tick: Callable[[], None], secrets: Secrets
    ) -> int | None:
        """Return the exit status, or None if time ran out. The last tick comes after the exit."""
        deadline = time.monotonic() + timeout_s
        with closing(self), log.open("ab") as output:
            assert self._process.stdout
            pipe, writer = self._process.stdout.fileno(), LogWriter(output, secrets)
            try:
                while (status := self._process.poll()) is None and time.monotonic() < deadline:
                    on_tick()
                    _copy_for(_POLL_S, pipe, writer)
            finally:
                self._kill()
                writer.write(_read(pipe, 0))
                writer.finish()
        on_tick()
        return status

    def close(self) -> None:
        with self._resources:
            self._kill()

    def _kill(self) -> None:
        if not self._is_killed:  # by a later time, its id may be another's
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            kill_family(self._family)
            self._is_killed = True


def supervise(
    command: Sequence[str],
    env: Mapping[str, str],
    log: Path,
    timeout_s: float,
    on_tick: Callable[[], None] = lambda: None,
    secrets: Secrets | None = None,
) -> int | None:
    """Start a child, and see it to its end."""
    return Child(command, env).supervise(log, timeout_s, on_tick, secrets or Secrets())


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
