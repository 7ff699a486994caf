"""The environment variables that are known to change a figure."""

import os
import re

_OF_COMPILERS = re.compile(r"TORCH(INDUCTOR|DYNAMO|_COMPILE)_|AOT_INDUCTOR_|TRITON_|NEXFORT_")
_OF_EAGER_TOO = re.compile(
    r"PYTORCH_(?!.*CACHE$)|TORCH_(CUDNN|BLAS|ALLOW_TF32)_|DIFFUSERS_ATTN_"
    r"|CUBLAS|CUDNN_|CUDA_LAUNCH_BLOCKING|NVIDIA_TF32_|(ATEN|OMP|MKL|ONEDNN|DNNL)_"
    r"|GOMP_SPINCOUNT|KMP_BLOCKTIME"
)
# A worker has caches of its own, and container images state versions.
_WITHOUT_EFFECT = ("_DIR", "_HOME", "_REMOTE_CACHE", "_VERSION")

WAIT_POLICY = "OMP_WAIT_POLICY"
WAIT_VARIABLES = frozenset({WAIT_POLICY, "GOMP_SPINCOUNT", "KMP_BLOCKTIME"})
PASSIVE_MARK = "BENCH_BACKENDS_PASSIVE"
"""Tells a worker that its wait policy is the harness's choice, and not the user's."""


def perf_env_vars() -> list[str]:
    """The names of those that the user has set."""
    ours = {WAIT_POLICY} if PASSIVE_MARK in os.environ else set()
    return sorted(filter(affects_speed, os.environ.keys() - ours))


def affects_speed(variable: str) -> bool:
    return _is(_OF_COMPILERS, variable) or affects_eager(variable)


def affects_eager(variable: str) -> bool:
    return _is(_OF_EAGER_TOO, variable)


def _is(kind: re.Pattern[str], variable: str) -> bool:
    return bool(kind.match(variable)) and not variable.endswith(_WITHOUT_EFFECT)
