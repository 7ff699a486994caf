"""Clean up and stop if the parent dies without the chance to do it."""

import atexit
import os
import select
import shutil
import signal
import threading

from ..protocol import FAMILY_VARIABLE, SANDBOX_VARIABLE


class Lifeline:
    """The parent holds standard input open for as long as it lives, and writes only to wake us."""

    def __init__(self) -> None:
        self.woken = threading.Event()
        self.undisturbed = threading.Lock()
        """It cannot be had once the clean-up has begun."""
        self._pipe, self._sandbox = os.dup(0), os.environ[SANDBOX_VARIABLE]
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that a prompt fails instead of hanging
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()
        atexit.register(self._let_finish)

    def _let_finish(self) -> None:
        """Printing fails once the parent is dead, which can end the worker before the clean-up."""
        if select.select([self._pipe], [], [], 1)[0]:
            self._watcher.join()

    def _watch(self) -> None:
        while os.read(self._pipe, 1):
            self.woken.set()
        self.undisturbed.acquire()
        try:
            from ..processes.family import kill_family  # another interpreter may lack psutil

            kill_family(os.environ[FAMILY_VARIABLE])
        finally:
            shutil.rmtree(self._sandbox, ignore_errors=True)
            os.killpg(os.getpid(), signal.SIGKILL)
