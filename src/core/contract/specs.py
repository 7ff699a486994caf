"""What plugins register. Specs name their code by import string, so listing them is instant."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, get_args

from .backend import BackendOptions
from .requirements import Requirement
from .workload import WorkloadOptions

Kind = Literal["pipeline", "weights", "attention", "cache", "compiler"]
KINDS: tuple[Kind, ...] = get_args(Kind)
"""In the order in which the stages of a stack are applied."""

STORED_IF_SET = {"stored": "if set"}
"""The `metadata` of an option that was added later. While it is None, rows keep their ids."""

Medium = Literal["pictures", "sound"]


@dataclass(frozen=True, kw_only=True)
class Environment:
    """What a backend's worker needs, when that cannot be installed beside the user's torch."""

    packages: tuple[str, ...]
    """Requirements, including torch and the workloads' packages."""
    python: str | None = None
    """A version, such as "3.11"."""
    size_gb: float | None = None
    """On disk, to tell the user beforehand."""
    unless_importable: tuple[str, ...] = ()
    """If the current interpreter can import all these modules, it is used instead."""


@dataclass(frozen=True)
class Spec:
    name: str
    factory: str
    """`module:attribute`, imported only when it is used."""
    _: KW_ONLY
    description: str = ""


@dataclass(frozen=True, kw_only=True)
class RunnableSpec(Spec):
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Option values that make this a preset. The user's are merged over them."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Option values that the name stands for, which the user therefore cannot set."""
    requires: tuple[str, ...] = ()
    """Top-level modules that must be installed, each with any bounds, as in "diffusers>=0.36"."""
    check: str | None = None
    """`module:function`, called with the options before the run, in a process that has torch.

    It raises ValueError to reject them. A workload's may return the names of its targets.
    """

    def __post_init__(self) -> None:
        for each in self.requires:
            Requirement.parse(each)


@dataclass(frozen=True, kw_only=True)
class BackendSpec(RunnableSpec):
    options: type[BackendOptions] = BackendOptions
    kind: Kind = "compiler"
    """Its place in a stack, which has at most one of each kind."""
    conflicts: tuple[str, ...] = ()
    """The kinds and names of backends that it cannot be stacked with."""
    stacks_with: tuple[str, ...] = ()
    """The names of those that it takes although their kind is among its `conflicts`."""
    includes: tuple[str, ...] = ()
    """The names of stages whose work it does itself. `tune` does not stack it with them."""
    wraps_calls: bool = False
    """A cache that only defines `wrap`. A conflict with the kind `cache` does not apply to it."""
    skips_work: bool = False
    """Like any cache, it is judged by its final pictures. It sets its targets' `skipped_flops`."""
    calibrated: tuple[str, ...] = ()
    """If it wraps calls, the options that its `calibrate` fits to one model and its steps."""
    devices: tuple[str, ...] = ("cpu", "cuda")
    takes_host_models: bool = False
    """`optimize` may give it a model that is not yet on the GPU, which is the targets' `device`."""
    obstacle: Callable[[str], str | None] | None = None
    """Given the device type, says what this machine lacks, if anything. Imports no torch."""
    environment: Environment | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    """Variables set before the worker starts."""
    tolerance: float | Callable[[Any], float | None] | None = None
    """Declares the backend lossy: the relative L2 error that a target may have.

    A function gets the options, for a backend that only some of them make lossy.
    """
    default: bool | Callable[[str, str], bool] = False
    """Whether it runs when no backends are named; a function gets the workload and device type."""
    compile_cost: float | Callable[[Any], float] | None = None
    """Roughly its cold compile time in seconds on a large model. `--budget` orders rows by it.

    Unset, it is 100 for a compiler and 1 for any other stage.
    """
    strengths: Sequence[Mapping[str, Any]] = ()
    """Options from the gentlest to the boldest. `tune` goes as far as the quality limits allow."""
    alternatives: Sequence[Mapping[str, Any]] = ()
    """Options that may be faster. `tune` tries each on its best stack."""
    when_offloaded: Mapping[str, Any] = field(default_factory=dict)
    """Values for those of its `STORED_IF_SET` options that are unset, under `workload.offload`."""
    when_too_large: Mapping[str, Any] = field(default_factory=dict)
    """Options that save memory. `tune` tries them on a fast stack that is over its limit."""
    baseline: bool = False
    """It leaves the model alone, and so is the row that every run includes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kind not in KINDS:
            raise ValueError(f"{self.name} has the kind {self.kind!r}, which is none of {KINDS}")


@dataclass(frozen=True, kw_only=True)
class StackSpec(BackendSpec):
    """A name for a stack of registered backends. They bring everything else."""

    factory: str = ""
    stages: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class WorkloadSpec(RunnableSpec):
    options: type[WorkloadOptions] = WorkloadOptions
    cuda_dtype: str = "bfloat16"
    cpu_dtype: str = "float32"
    resizable: bool = False
    """Its options have `height` and `width`, and it defines `generate_resized`."""
    default_priority: int | None = None
    """When no workload is named, the highest priority that fits the device runs."""
    gpu_memory_gib: float = 0
    """Free GPU memory that it needs to be chosen as the default. With 0 it needs no GPU."""
    denoiser_config: str | None = None
    """`module:function`, from a table of options to what is known of the denoiser's `config.json`.

    It tells `optimize` the architecture of a recipe that names only this workload.
    """


@dataclass(frozen=True, kw_only=True)
class FamilySpec(Spec):
    """Models that the fused backends can run. Its factory is a `toolkit.fused.Family`."""

    models: tuple[str, ...]
    """The names of their classes."""
    default_for: tuple[str, ...] = ()
    """Workloads, and the classes of saved pipelines, for which `fused` runs unasked on a GPU."""
    requires: tuple[str, ...] = ()
    """What it needs beyond the fused backends themselves, as in a backend's spec."""


@dataclass(frozen=True, kw_only=True)
class MetricSpec(Spec):
    """A measure of quality. Its factory takes a row's pictures and eager's, and returns a number.

    Each is `[frames, 3, height, width]` in float32, from 0 to 1, on the run's device. A measure
    of sound takes two clips of `[channels, samples]`.
    """

    medium: Medium = "pictures"
    higher_is_better: bool = True
    default: bool = False
    """Whether it is measured unasked."""
    limits_for_caches: tuple[float, float] | None = None
    """For an image and for a video. They bind a row that skips work, if the user gives no limit."""
    floor: float | None = None
    """On trained weights, it binds each frame or clip of a lossy row, unless a limit is laxer."""


@dataclass(frozen=True)
class ReportSpec(Spec):
    """A report format. Its factory is a function from a stored run to text."""
