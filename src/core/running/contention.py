"""Keep the times of a run on the CPU sound while other processes use its cores.

OpenMP's threads spin while they wait for each other. When one of them has lost its core, the others
spin through their time slices at every operator, and a generation takes many times as long.
Sleeping cures that, but is slower on an idle machine, and is not what a user's process does there.
"""

import os
import time
from collections.abc import Mapping
from contextlib import suppress

import psutil

from ..perf_env_vars import PASSIVE_MARK, WAIT_POLICY, WAIT_VARIABLES
from ..protocol import FAMILY_VARIABLE

_SHORTEST_WATCH_S = 0.25
_NEGLIGIBLE_CORES = 0.25


class Contention:
    """Watches, from its creation, how much of this process's cores the others take."""

    def __init__(self) -> None:
        has_affinity = hasattr(os, "sched_getaffinity")
        self._cores = os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1)
        self._start, self._others_at_start_s = time.monotonic(), self._others_s()

    def calls_for_passive_waiting(self) -> bool:
        threads = self._threads()
        if threads == 1 or not WAIT_VARIABLES.isdisjoint(os.environ):
            return False
        time.sleep(max(0, self._start + _SHORTEST_WATCH_S - time.monotonic()))
        taken = (self._others_s() - self._others_at_start_s) / (time.monotonic() - self._start)
        return taken > max(0, len(self._cores) - threads) + _NEGLIGIBLE_CORES

    def _threads(self) -> int:
        """As torch chooses them."""
        with suppress(KeyError, ValueError):
            return int(os.environ["OMP_NUM_THREADS"])
        return min(len(self._cores), psutil.cpu_count(logical=False) or len(self._cores))

    def _others_s(self) -> float:
        cores = (t for n, t in enumerate(psutil.cpu_times(percpu=True)) if n in self._cores)
        busy_s: float = sum(times.user + times.nice + times.system for times in cores)
        own = psutil.Process()
        own_s: float = sum(own.cpu_times()[:4])  # with the children that have ended
        for child in own.children():
            with suppress(psutil.Error):
                if FAMILY_VARIABLE in child.environ():
                    own_s += sum(child.cpu_times()[:4])
        return busy_s - own_s


def passive_waiting(env: Mapping[str, str]) -> dict[str, str]:
    """What to add to a row's `env`, unless that has a say of its own."""
    return {WAIT_POLICY: "PASSIVE", PASSIVE_MARK: "1"} if WAIT_VARIABLES.isdisjoint(env) else {}
