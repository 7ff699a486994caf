"""Facts about this machine that need no torch."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path

_OF_COMPILERS = re.compile(r"TORCH(INDUCTOR|DYNAMO|_COMPILE)_|AOT_INDUCTOR_|TRITON_|NEXFORT_")
_OF_EAGER_TOO = re.compile(
    r"PYTORCH_|TORCH_(CUDNN|BLAS|ALLOW_TF32)_|CUBLAS|CUDNN_|CUDA_LAUNCH_BLOCKING|NVIDIA_TF32_"
    r"|DIFFUSERS_ATTN_|(OMP|MKL)_NUM_"
)
# A worker has caches of its own, and container images state versions.
_WITHOUT_EFFECT = ("_DIR", "_REMOTE_CACHE", "_VERSION")


def steering_variables() -> list[str]:
    """The names of the variables that are set and can change a figure."""
    return sorted(name for name in os.environ if _is(_OF_COMPILERS, name) or steers_eager(name))


def steers_eager(variable: str) -> bool:
    return _is(_OF_EAGER_TOO, variable)


def cpu_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()


def _is(kind: re.Pattern[str], variable: str) -> bool:
    return bool(kind.match(variable)) and not variable.endswith(_WITHOUT_EFFECT)
