"""A child's log, written without its secrets and read without holding all of it in memory."""

import os
from pathlib import Path
from typing import BinaryIO

from ..secrets import Secrets

LARGEST_LOG_BYTES = 256 * 2**20
_END_BYTES = 2**16
_LONGEST_LINE_BYTES = 2**20


class LogWriter:
    """Holds back an unfinished line, which may end in the first half of a secret.

    Of a log beyond the limit, it keeps the start and the end, where the cause of a failure is.
    """

    def __init__(self, file: BinaryIO, secrets: Secrets) -> None:
        self._file, self._secrets = file, secrets
        self._unfinished, self._end = b"", b""
        self._size = 0

    def write(self, data: bytes) -> None:
        data = self._unfinished + data
        cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) - cut > _LONGEST_LINE_BYTES:
            data = self._cleaned(data)
            cut = max(0, len(data) - _END_BYTES)
        self._unfinished = data[cut:]
        self._store(self._cleaned(data[:cut]))

    def finish(self) -> None:
        self._store(self._cleaned(self._unfinished))
        if dropped := max(0, self._size - LARGEST_LOG_BYTES) - len(self._end):
            self._file.write(f"\n[{dropped:,} bytes of this log are left out]\n".encode())
        self._file.write(self._end)
        self._file.flush()

    def _cleaned(self, data: bytes) -> bytes:
        return os.fsencode(self._secrets.hidden_in(os.fsdecode(data)))

    def _store(self, data: bytes) -> None:
        room = max(0, LARGEST_LOG_BYTES - self._size)
        self._size += len(data)
        self._file.write(data[:room])
        self._file.flush()
        self._end = (self._end + data[room:])[-_END_BYTES:]


def log_end(log: Path, most_bytes: int = _END_BYTES) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - most_bytes))
        return file.read(most_bytes).decode(errors="replace")


def last_line(log: Path) -> str:
    lines = log_end(log).strip().splitlines()
    return lines[-1].strip() if lines else ""
