"""Compare compilers on a diffusion pipeline: speed, compile cost and accuracy.

Importing this package never imports torch.
"""

from .api.comparing import Interrupted, compare, tune
from .api.measuring import CallTiming, measure
from .api.optimizing import optimize, restore
from .api.stored import compare_runs, export, load_results
from .core.contract.backend import (
    ALL_CHANGES,
    FOLLOWED_BY_DYNAMO,
    Backend,
    BackendOptions,
    Call,
    Target,
)
from .core.contract.hooks import hookimpl
from .core.contract.specs import (
    BackendSpec,
    Environment,
    FamilySpec,
    MetricSpec,
    ReportSpec,
    StackSpec,
    WorkloadSpec,
)
from .core.contract.workload import Part, Workload, WorkloadOptions
from .core.errors import BenchError, ConfigError, UnknownTarget, Unsupported
from .core.progress import Progress
from .core.results.changes import Change, Changes, RowChange
from .core.results.figures import (
    Diagnosis,
    Figures,
    Incident,
    Kernel,
    NewShape,
    Profile,
    Quality,
    Resize,
    TargetFigures,
    Timing,
)
from .core.results.model import Ranking, Row, Run, Verdict

__all__ = [
    "ALL_CHANGES",
    "FOLLOWED_BY_DYNAMO",
    "Backend",
    "BackendOptions",
    "BackendSpec",
    "BenchError",
    "Call",
    "CallTiming",
    "Change",
    "Changes",
    "ConfigError",
    "Diagnosis",
    "Environment",
    "FamilySpec",
    "Figures",
    "Incident",
    "Interrupted",
    "Kernel",
    "MetricSpec",
    "NewShape",
    "Part",
    "Profile",
    "Progress",
    "Quality",
    "Ranking",
    "ReportSpec",
    "Resize",
    "Row",
    "RowChange",
    "Run",
    "StackSpec",
    "Target",
    "TargetFigures",
    "Timing",
    "UnknownTarget",
    "Unsupported",
    "Verdict",
    "Workload",
    "WorkloadOptions",
    "WorkloadSpec",
    "compare",
    "compare_runs",
    "export",
    "hookimpl",
    "load_results",
    "measure",
    "optimize",
    "restore",
    "tune",
]
