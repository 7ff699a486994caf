"""Compare compilers on a diffusion pipeline: speed, compile cost and accuracy.

Importing this package never imports torch.
"""

from .api.comparing import Interrupted, compare, load_results
from .api.measuring import CallTiming, measure
from .api.optimizing import optimize
from .core.contract.backend import Backend, BackendOptions, Call, Target
from .core.contract.hooks import hookimpl
from .core.contract.specs import BackendSpec, Environment, ReportSpec, WorkloadSpec
from .core.contract.workload import Part, Workload, WorkloadOptions
from .core.errors import BenchError, ConfigError, Unsupported
from .core.progress import Progress
from .core.results import Figures, Ranking, Row, Run, TargetFigures, Timing, Verdict

__all__ = [
    "Backend",
    "BackendOptions",
    "BackendSpec",
    "BenchError",
    "Call",
    "CallTiming",
    "ConfigError",
    "Environment",
    "Figures",
    "Interrupted",
    "Part",
    "Progress",
    "Ranking",
    "ReportSpec",
    "Row",
    "Run",
    "Target",
    "TargetFigures",
    "Timing",
    "Unsupported",
    "Verdict",
    "Workload",
    "WorkloadOptions",
    "WorkloadSpec",
    "compare",
    "hookimpl",
    "load_results",
    "measure",
    "optimize",
]
