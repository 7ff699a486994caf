"""Clean up and stop if the parent dies without the chance to do it."""

import os
import shutil
import signal
import threading

from ..protocol import SANDBOX_VARIABLE


def stop_with_parent() -> None:
    """The parent holds standard input open for as long as it lives, and never writes to it."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that a prompt fails instead of hanging
    threading.Thread(target=_watch, args=[lifeline], daemon=True).start()


def _watch(lifeline: int) -> None:
    os.read(lifeline, 1)
    try:
        from ..processes.family import (  # another interpreter may lack psutil
            FAMILY_VARIABLE,
            kill_family,
        )

        kill_family(os.environ[FAMILY_VARIABLE])
    finally:
        shutil.rmtree(os.environ.get(SANDBOX_VARIABLE, ""), ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)
