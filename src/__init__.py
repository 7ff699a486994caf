"""Compare compilers on a diffusion pipeline: speed, compile cost and accuracy.

Importing this package never imports torch.
"""

from .core.contract.backend import Backend, BackendOptions, Call, Target
from .core.contract.hooks import hookimpl
from .core.contract.specs import BackendSpec, ReportSpec, WorkloadSpec
from .core.contract.workload import Part, Workload, WorkloadOptions
from .core.errors import BenchError, ConfigError, Unsupported

__all__ = [
    "Backend",
    "BackendOptions",
    "BackendSpec",
    "BenchError",
    "Call",
    "ConfigError",
    "Part",
    "ReportSpec",
    "Target",
    "Unsupported",
    "Workload",
    "WorkloadOptions",
    "WorkloadSpec",
    "hookimpl",
]
