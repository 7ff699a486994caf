"""The processes that a worker has started, read from /proc since it may lack psutil."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..protocol import FAMILY_VARIABLE

PROC = Path("/proc")


class _Status(NamedTuple):
    started: int
    pid: int
    parent: int
    session: int


_is_ours: dict[tuple[int, int], bool] = {}
"""By id and inode, as ids are reused. Each is looked at once, since a host may have thousands."""


def descendants() -> list[Path]:
    """Their folders. One that detached itself is known by its session or its environment."""
    if not PROC.is_dir():
        return []
    with os.scandir(PROC) as entries:
        alive = {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}
    alive.pop(os.getpid(), None)
    own = _status(os.getpid())
    ours = {pid for pid, inode in alive.items() if _is_ours.get((pid, inode))}
    new = (_status(pid) for pid, inode in alive.items() if (pid, inode) not in _is_ours)
    for each in sorted(filter(None, new)):  # parents come first
        if own and each.started >= own.started and _descends(each, ours):
            ours.add(each.pid)
        _is_ours[each.pid, alive[each.pid]] = each.pid in ours
    return [PROC / str(pid) for pid in sorted(ours)]


def read(file: Path) -> bytes:
    """Empty if the process has ended, or is another user's."""
    with suppress(OSError):
        return file.read_bytes()
    return b""


def _descends(process: _Status, ours: set[int]) -> bool:
    if {process.parent, process.session} & {os.getpid(), *ours}:
        return True
    mark = f"{FAMILY_VARIABLE}={os.environ.get(FAMILY_VARIABLE)}".encode()
    return mark in read(PROC / f"{process.pid}/environ").split(b"\0")


def _status(pid: int) -> _Status | None:
    fields = read(PROC / f"{pid}/stat").rpartition(b")")[2].split()
    return _Status(int(fields[19]), pid, int(fields[1]), int(fields[3])) if fields else None
