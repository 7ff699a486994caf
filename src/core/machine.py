"""Facts about this machine that need no torch."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path

# Of the flags that Linux lists for x86 and Arm, those that a compiler can emit instructions for.
_INSTRUCTION_SET = re.compile(
    r"(ss+e|avx|amx|fma|f16c|bmi|abm|popcnt|movbe|gfni|apx|asimd|sve|sme|atomics|fphp|bf16|i8mm).*"
)
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def cpu_features() -> list[str]:
    """The architecture, and its extensions that this CPU has."""
    flags = _cpu_fact("(?:flags|Features)") or ""
    return [platform.machine(), *sorted(filter(_INSTRUCTION_SET.fullmatch, flags.split()))]


def usable_cores() -> float:
    """Those that this process may run on, or its container's quota if that is less."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for files in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # no such file, or the quota is "max"
            quota, period = map(int, " ".join((_CGROUP / f).read_text() for f in files).split())
            return min(cores, quota / period) if quota > 0 else cores
    return cores


def cpu_name() -> str:
    return _cpu_fact("model name") or platform.processor() or platform.machine()


def _cpu_fact(name: str) -> str | None:
    with suppress(OSError):
        if match := re.search(rf"^{name}\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return match[1]
    return None
