"""What a worker measures and finds. A figure that was not measured is None."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from .stats import Estimate

Timer = Literal["do_bench", "wall", "generation"]
"""`generation` times the calls that a pipeline itself makes: by CUDA events, on a GPU."""
TIMER_NAMES: dict[Timer, str] = {
    "do_bench": "by do_bench",
    "wall": "by the clock",
    "generation": "from within a generation",
}
KernelGroup = Literal["matmul", "attention", "convolution", "rest"]
KERNEL_GROUPS: tuple[KernelGroup, ...] = get_args(KernelGroup)


@dataclass(kw_only=True)
class Timing:
    median_ms: float
    ci95_ms: tuple[float, float]
    samples_ms: list[float]
    timer: Timer
    wall_ms: float | None = None
    """The cross-check: back-to-back calls under a synchronised wall clock."""
    mean_ms: float | None = None
    repeat_medians_ms: list[float] = field(default_factory=list)

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.median_ms, *self.ci95_ms)


@dataclass(kw_only=True)
class TargetFigures:
    time: Timing | None = None
    """Of one call."""
    in_generation: Timing | None = None
    """Of all its calls in a generation. None for a target that runs inside another."""
    compiled: bool = False
    left_eager: str | None = None
    """Why the backend could not take this default target."""
    compile_s: float | None = None
    first_call_s: float | None = None
    error: float | None = None
    """The worst distance from float32, over the calls that have a reference."""
    error_limit: float | None = None
    inputs_checked: int | None = None
    flops: int | None = None
    calls_per_generation: int | None = None
    inputs: dict[str, str] = field(default_factory=dict)
    """The real dtypes and shapes of the timed call."""
    eager_share: float | None = None
    """The share of the target's layers that still ran as Python modules."""
    notes: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class Figures:
    """What is measured alike of eager and of a backend."""

    step: Timing | None = None
    pipeline: Timing | None = None
    new_length: Timing | None = None
    """Of a generation whose prompt has a length that is new, where a length changes shapes."""
    outside_targets_ms: float | None = None
    """What a generation spends outside all targets."""
    surroundings_ms: dict[str, float] = field(default_factory=dict)
    """The parts of that which have a name, such as text encoding."""
    targets: dict[str, TargetFigures] = field(default_factory=dict)
    error: float | None = None
    peak_memory_bytes: int | None = None
    device_memory_bytes: int | None = None
    """All that the driver has handed out after a generation, with context and caches."""
    clock_mhz: float | None = None
    power_w: float | None = None
    energy_j: float | None = None

    @property
    def overall_time(self) -> Timing | None:
        """What a real request takes, and rows are ranked by. A plain module has only its step."""
        return self.new_length or self.pipeline or self.step


@dataclass(frozen=True, kw_only=True)
class Incident:
    reason: str
    source: str | None = None
    """`file:line`"""
    code: str | None = None
    count: int = 1
    intended: bool = False
    """A graph break at a function that was kept out of the graph on purpose."""


@dataclass(kw_only=True)
class Diagnosis:
    graphs: int | None = None
    """None for a compiler whose graphs cannot be seen."""
    graph_breaks: list[Incident] = field(default_factory=list)
    recompiles: list[Incident] = field(default_factory=list)
    cuda_graph_skips: list[Incident] = field(default_factory=list)
    eager_targets: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Kernel:
    name: str
    group: KernelGroup
    ms: float
    calls: float


@dataclass(kw_only=True)
class Profile:
    """Under the profiler, so slower than the timed calls. Kernels are those of one step."""

    trace: str | None = None
    step_ms: float
    groups_ms: dict[KernelGroup, float]
    idle_ms: float | None
    top_kernels: list[Kernel]
    generation_ms: float
    generation_idle_ms: float | None
    syncs: list[Incident] | None
    """In one generation."""


@dataclass(kw_only=True)
class NewShape:
    """The backend on shapes that it was not compiled for."""

    status: Literal["ok", "inaccurate", "refused", "failed"] = "ok"
    reason: str | None = None
    cost_s: float | None = None
    recompiled: bool | None = None
    step: Timing | None = None
    speedup: float | None = None
    speedup_ci95: tuple[float, float] | None = None
    error: float | None = None


@dataclass(kw_only=True)
class Resize(NewShape):
    height: int
    width: int


def named_shapes(resizes: list[Resize], prompt: NewShape | None) -> dict[str, NewShape]:
    sizes = {f"{resize.width}x{resize.height}": resize for resize in resizes}
    return {**({"another prompt length": prompt} if prompt else {}), **sizes}


@dataclass(kw_only=True)
class Score:
    worst: float
    mean: float
    limit: float | None = None
    higher_is_better: bool = True


@dataclass(kw_only=True)
class Quality:
    """Of a lossy row's final pictures and sound, against eager's for the same prompts and seeds."""

    scores: dict[str, Score]
    """By metric."""
    samples: int
    worst_prompt: str | None = None
    """None is the workload's own."""
    worst_seed: int
    worst_pair: str | None = None
    """A picture with eager's on the left and the row's on the right."""


@dataclass(kw_only=True)
class Findings:
    """What only the first worker of a row looks for."""

    quality: Quality | None = None
    skipped_share: float | None = None
    """Of its denoisers' layers in a generation. None for a row without a cache stage."""
    calibrated: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """In the eager row of a tune: by stage, the options found for each of its strengths."""
    profile: Profile | None = None
    resizes: list[Resize] = field(default_factory=list)
    other_prompt_length: NewShape | None = None
    """None where a prompt's length changes no shape."""
    needs_example: bool | None = None
    """Whether `optimize` needs one to do what this row did."""


@dataclass(kw_only=True)
class Facts:
    """What every worker of a row reports. The row has those of the last."""

    flops: int | None = None
    pipeline_flops: int | None = None
    psnr_db: float | None = None
    """None also when the image equals eager's."""
    image_identical: bool | None = None
    diagnosis: Diagnosis | None = None
    model: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
