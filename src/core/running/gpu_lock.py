"""Make runs on one host take turns on a GPU, whoever started them."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import BenchError
from ..progress import OnProgress, Progress
from ..protocol import Gpu

_FOLDER_VARIABLE = "BENCH_BACKENDS_LOCKS"
_FOLDER = "/tmp"  # not TMPDIR, which differs between users and between jobs
_POLL_S = 0.1


@contextmanager
def holding_gpu(gpu: Gpu, on_progress: OnProgress, check: Callable[[], None]) -> Iterator[None]:
    """The system releases the lock when its holder dies."""
    descriptor = _lock_file_of(gpu)
    try:
        if not _try_to_lock(descriptor):
            on_progress(Progress(phase=f"waiting for another run on GPU {gpu.index}"))
            while not _try_to_lock(descriptor):
                check()
                time.sleep(_POLL_S)
        yield
    finally:
        os.close(descriptor)


def require_lockable(gpu: Gpu) -> None:
    os.close(_lock_file_of(gpu))


def _lock_file_of(gpu: Gpu) -> int:
    folder = Path(os.environ.get(_FOLDER_VARIABLE) or _FOLDER)
    try:
        return _opened(folder / f"bench-backends-{gpu.uuid}.lock")
    except OSError as error:
        advice = f"set {_FOLDER_VARIABLE} to a folder that every run on this host can write to"
        raise BenchError(f"cannot lock the GPU in {folder}: {error.strerror}; {advice}") from None


def _opened(path: Path) -> int:
    """Read-only, which is enough to lock: lock libraries write, and fail on another user's file."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    os.fchmod(descriptor, 0o444)
    return descriptor


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
