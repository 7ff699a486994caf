"""Options of the built-in compilers. Imports no torch."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from .. import BackendOptions
from ..toolkit.options import STORED_IF_SET, require_choice

_EXACT_ATTENTION = (
    r"eager|flex|native|xformers|aiter(_fa2_hub)?|_native_(cudnn|efficient|flash|math|npu|xla)"
    r"|_?flash(_varlen|_\d|_hub)*"
)
_MEMORY_FORMATS = ("channels_last", "contiguous_format", "preserve_format")
_NEXFORT_MODE_WORDS = (
    "max-optimize",
    "max-autotune",
    "benchmark",
    "low-precision",
    "freezing",
    "cudagraphs",
    "cache-all",
    "jit",
    "disable-runtime-fusion",
)
_NEXFORT_QUANTISATIONS = (
    "int8_dynamic",
    "fp8_e4m3_e4m3_dynamic",
    "fp8_e4m3_e4m3_dynamic_per_tensor",
)
_NEXFORT_COMPONENTS = (
    "transformer",
    "unet",
    "vae",
    "vae.decoder",
    "text_encoder",
    "text_encoder_2",
    "image_processor",
)

TRITON = "triton>=3.6"
FUSED_REQUIRES = (TRITON, "diffusers>=0.35")


@dataclass(frozen=True, kw_only=True)
class CompilerOptions(BackendOptions):
    regional: bool = False
    mode: str = "default"
    config: dict[str, Any] = field(default_factory=dict)
    channels_last: bool = False
    fuse_qkv: bool = False
    cuda_graphs: bool | None = None
    """Unset, it follows `mode`."""


@dataclass(frozen=True, kw_only=True)
class AotiOptions(CompilerOptions):
    dynamic: bool = False


@dataclass(frozen=True, kw_only=True)
class TracingOptions(BackendOptions):
    fullgraph: bool = False
    dynamic: bool | None = None
    dynamo: dict[str, Any] = field(default_factory=dict)
    keep_eager: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.fullgraph and self.keep_eager:
            raise ValueError("keep_eager breaks the graph, so it needs fullgraph = false")


@dataclass(frozen=True, kw_only=True)
class InductorOptions(CompilerOptions, TracingOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class DynamoOptions(TracingOptions):
    name: str
    config: dict[str, Any] = field(default_factory=dict)
    """Passed on as the `options` of `torch.compile`."""


@dataclass(frozen=True, kw_only=True)
class QuantisedOptions(BackendOptions):
    fp8: bool
    skip: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class AttentionOptions(BackendOptions):
    name: str


@dataclass(frozen=True, kw_only=True)
class SparseOptions(AttentionOptions):
    density: float = 0.3
    """The share of the blocks of keys that are computed exactly."""
    dense_steps: int | None = None
    """Unset, the first fifth of the steps."""
    dense_layers: int = 2

    def __post_init__(self) -> None:
        if not 0 < self.density <= 1:
            raise ValueError(f"density must be above 0 and at most 1, got {self.density}")
        if min(self.dense_steps or 0, self.dense_layers) < 0:
            raise ValueError("dense_steps and dense_layers must not be negative")


@dataclass(frozen=True, kw_only=True)
class DispatchOptions(AttentionOptions):
    lossy: bool | None = None
    """Unset, it is lossy unless it is a backend that is known to compute exact attention."""

    @property
    def is_lossy(self) -> bool:
        is_exact = re.fullmatch(_EXACT_ATTENTION, self.name)
        return not is_exact if self.lossy is None else self.lossy


@dataclass(frozen=True, kw_only=True)
class FusedOptions(BackendOptions):
    fp8: bool
    int8: bool
    cuda_graphs: bool = True
    skip: list[str] = field(default_factory=list)
    offload: bool | float | Literal["auto"] | None = field(default=None, metadata=STORED_IF_SET)
    """Whether blocks stay on the host. A number is the GiB of them that may stay on the GPU."""
    fast_pipeline: bool | None = field(default=None, metadata=STORED_IF_SET)
    """With false, text encoders and post-processing stay as they are."""

    def __post_init__(self) -> None:
        if isinstance(self.offload, int | float) and not 0 <= self.offload < math.inf:
            raise ValueError("offload must be true, false, 'auto' or a number of GiB")

    @property
    def is_offloaded(self) -> bool:
        return self.offload is not None and self.offload is not False

    @property
    def precision(self) -> str:
        return "fp8" if self.fp8 else "int8" if self.int8 else "model"


@dataclass(frozen=True, kw_only=True)
class NexfortOptions(BackendOptions):
    mode: str = "max-autotune:benchmark:low-precision:cudagraphs"
    memory_format: str = "channels_last"
    fuse_qkv: bool = False
    ignore: list[str] = field(default_factory=lambda: ["image_processor"])
    quantize: str | None = None

    def __post_init__(self) -> None:
        # nexfort itself would notice a wrong word only at the first call.
        if self.mode not in ("O2", "O3"):
            for word in self.mode.split(":"):
                require_choice("mode word", word, _NEXFORT_MODE_WORDS)
        require_choice("memory_format", self.memory_format, _MEMORY_FORMATS)
        require_choice("quantize", self.quantize, _NEXFORT_QUANTISATIONS)
        for component in self.ignore:
            require_choice("component to ignore", component, _NEXFORT_COMPONENTS)
