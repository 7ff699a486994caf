"""End a worker's descendants, including those that left its process group."""

import os
from contextlib import suppress

import psutil

from ..protocol import FAMILY_VARIABLE


def kill_family(family: str) -> None:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(FAMILY_VARIABLE) == family:
                process.kill()
