"""Facts about this machine that need no torch."""

import platform
import re
from contextlib import suppress
from pathlib import Path

# Of the flags that Linux lists for x86 and Arm, those that a compiler can emit instructions for.
_INSTRUCTION_SET = re.compile(
    r"(ss+e|avx|amx|fma|f16c|bmi|abm|popcnt|movbe|gfni|apx|asimd|sve|sme|atomics|fphp|bf16|i8mm).*"
)


def cpu_features() -> list[str]:
    """The architecture, and its extensions that this CPU has."""
    flags = _cpu_fact("(?:flags|Features)") or ""
    return [platform.machine(), *sorted(filter(_INSTRUCTION_SET.fullmatch, flags.split()))]


def cpu_name() -> str:
    return _cpu_fact("model name") or platform.processor() or platform.machine()


def _cpu_fact(name: str) -> str | None:
    with suppress(OSError):
        if match := re.search(rf"^{name}\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return match[1]
    return None
