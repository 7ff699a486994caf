"""Clock, power and other users of a GPU, read through NVML."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import torch

_POLL_S = 0.02
_BUSY_PERCENT = 10
_UTILISATION_LAG_S = 1.2
"""NVML averages over up to a second, so it may still show the worker before."""


class Reading(NamedTuple):
    seconds: float
    clock_mhz: int | None
    energy_mj: int | None


@dataclass
class Load:
    clock_mhz: float | None = None
    power_w: float | None = None


class Telemetry:
    """Answers None wherever NVML, or the card, has no answer."""

    def __init__(self, device: torch.device) -> None:
        self._handle = None
        if device.type != "cuda":
            return
        try:
            import pynvml
        except ImportError:
            return
        self._nvml = pynvml
        self._ask(pynvml.nvmlInit)
        # CUDA_VISIBLE_DEVICES renumbers torch's devices, but not NVML's.
        uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None)
        self._handle = self._ask(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}")

    @property
    def available(self) -> bool:
        return self._handle is not None

    def facts(self) -> dict[str, Any]:
        if not self.available:
            return {}
        limit_mw = self._ask(self._nvml.nvmlDeviceGetEnforcedPowerLimit, self._handle)
        return {
            "driver": self._ask(self._nvml.nvmlSystemGetDriverVersion),
            "power_limit_w": limit_mw and limit_mw / 1000,
        }

    def is_busy(self) -> bool:
        """Before this process has done any work, load that lasts can only be someone else's."""
        until = time.monotonic() + _UTILISATION_LAG_S
        while self.available:
            rates = self._ask(self._nvml.nvmlDeviceGetUtilizationRates, self._handle)
            if not rates or rates.gpu <= _BUSY_PERCENT:
                break
            if time.monotonic() > until:
                return True
            time.sleep(_POLL_S)
        return False

    def has_other_processes(self) -> bool:
        if not self.available:
            return False
        processes = self._ask(self._nvml.nvmlDeviceGetComputeRunningProcesses, self._handle) or []
        pids = [process.pid for process in processes]
        if os.getpid() not in pids:  # in a container NVML gives the host's ids, and one is ours
            return len(pids) > 1
        return not all(map(_is_of_this_session, pids))

    @contextmanager
    def watching(self) -> Iterator[Load]:
        """The load during the block, filled in when it ends."""
        load = Load()
        if not self.available:
            yield load
            return
        readings: list[Reading] = []
        stop = threading.Event()

        def poll() -> None:
            while not stop.wait(_POLL_S):
                readings.append(self._read())

        thread = threading.Thread(target=poll, daemon=True)
        thread.start()
        try:
            yield load
        finally:
            stop.set()
            thread.join()
        clocks = [reading.clock_mhz for reading in readings if reading.clock_mhz]
        load.clock_mhz = median(clocks) if clocks else None
        load.power_w = mean_power_w(readings)

    def _read(self) -> Reading:
        nvml = self._nvml
        clock = self._ask(nvml.nvmlDeviceGetClockInfo, self._handle, nvml.NVML_CLOCK_SM)
        energy = self._ask(nvml.nvmlDeviceGetTotalEnergyConsumption, self._handle)
        return Reading(time.monotonic(), clock, energy)

    def _ask(self, query: Callable[..., Any], *args: Any) -> Any:
        try:
            return query(*args)
        except self._nvml.NVMLError:
            return None


def mean_power_w(readings: Sequence[Reading]) -> float | None:
    """The energy counter ticks about ten times a second, so measure from one tick to another."""
    ticks = [
        (after.seconds, after.energy_mj)
        for before, after in pairwise(readings)
        if before.energy_mj and after.energy_mj and after.energy_mj != before.energy_mj
    ]
    if len(ticks) < 2:
        return None
    (start, first_mj), (end, last_mj) = ticks[0], ticks[-1]
    return (last_mj - first_mj) / 1000 / (end - start)


def _is_of_this_session(pid: int) -> bool:
    try:
        return os.getsid(pid) == os.getsid(0)
    except OSError:
        return False
