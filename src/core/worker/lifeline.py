"""Clean up and stop if the parent dies without the chance to do it."""

import atexit
import os
import select
import shutil
import signal
import threading
from contextlib import AbstractContextManager

from ..protocol import SANDBOX_VARIABLE


def stop_with_parent() -> AbstractContextManager[object]:
    """The parent holds standard input open for as long as it lives, and never writes to it.

    Returns a lock that cannot be had once the clean-up has begun.
    """
    lifeline, undisturbed = os.dup(0), threading.Lock()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that a prompt fails instead of hanging
    sandbox = os.environ[SANDBOX_VARIABLE]
    watcher = threading.Thread(target=_watch, args=[lifeline, undisturbed, sandbox], daemon=True)
    watcher.start()
    atexit.register(_let_finish, watcher, lifeline)
    return undisturbed


def _let_finish(watcher: threading.Thread, lifeline: int) -> None:
    """Printing fails once the parent is dead, which can end the worker before the clean-up."""
    if select.select([lifeline], [], [], 1)[0]:
        watcher.join()


def _watch(lifeline: int, undisturbed: threading.Lock, sandbox: str) -> None:
    os.read(lifeline, 1)
    undisturbed.acquire()
    try:
        from ..processes.family import (  # another interpreter may lack psutil
            FAMILY_VARIABLE,
            kill_family,
        )

        kill_family(os.environ[FAMILY_VARIABLE])
    finally:
        shutil.rmtree(sandbox, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)
