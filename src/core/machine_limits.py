"""Tell a failure that the machine's limits caused from one that would happen anywhere."""

import errno
import os
import re
from typing import Literal

MachineLimit = Literal["memory", "disk", "quota", "processes", "files"]

FULL_DISKS: dict[MachineLimit | None, int] = {"disk": errno.ENOSPC, "quota": errno.EDQUOT}

_BY_ERRNO: dict[int | None, MachineLimit] = {
    errno.ENOSPC: "disk",
    errno.EDQUOT: "quota",
    errno.ENOMEM: "memory",
    errno.EAGAIN: "processes",
    errno.EMFILE: "files",
    errno.ENFILE: "files",
}
# Allocators, CUDA's libraries and compilers in other processes give us nothing but text.
_BY_TEXT: dict[str, MachineLimit] = {
    **{re.escape(os.strerror(number)): limit for number, limit in _BY_ERRNO.items() if number},
    r"out of memory|OUT_OF_MEMORY|can't allocate memory|std::bad_alloc|_ALLOC(ATION)?_FAILED"
    r"|memory exhausted|Killed signal terminated|died with <Signals\.SIGKILL": "memory",
    "can't start new thread": "processes",
}


def limit_behind(error: BaseException | None) -> MachineLimit | None:
    """Compilers wrap what they meet in errors of their own, so its causes count too."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            return "memory"
        if isinstance(error, OSError) and error.errno in _BY_ERRNO:
            return _BY_ERRNO[error.errno]
        if limit := limit_named_in(str(error)):
            return limit
        error = error.__cause__ or error.__context__
    return None


def limit_named_in(text: str) -> MachineLimit | None:
    return next((limit for words, limit in _BY_TEXT.items() if re.search(words, text)), None)
