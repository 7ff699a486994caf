"""Options of the built-in workloads. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from .. import WorkloadOptions
from ..core.errors import require_positive, unknown

DEFAULT_PROMPT = "A lighthouse on a cliff at dawn, waves breaking below"


@dataclass(frozen=True, kw_only=True)
class PipelineOptions(WorkloadOptions):
    """An option left unset is left to the pipeline."""

    height: int | None = None
    width: int | None = None
    steps: int | None = None
    batch: int = 1
    prompt: str | None = None
    guidance: float | None = None

    def __post_init__(self) -> None:
        require_positive(self, "height", "width", "steps", "batch")
        if not 0 <= self.seed < 2**62:
            raise ValueError(f"seed must be from 0 to 2^62, got {self.seed}")


@dataclass(frozen=True, kw_only=True)
class HubOptions(PipelineOptions):
    source: str
    weights: str = "pretrained"
    revision: str | None = None
    variant: str | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights != "pretrained":
            raise ValueError(f"weights: {self.source} runs with its own, so only 'pretrained' fits")


@dataclass(frozen=True, kw_only=True)
class FamilyOptions(PipelineOptions):
    height: int
    width: int
    steps: int
    prompt: str = DEFAULT_PROMPT
    weights: str = "random"
    repository: str | None = None
    """Where pretrained weights come from."""
    depth: int | None = None
    text_encoders: bool = True

    deepest: ClassVar[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("height", "width"):
            # The pipelines would round it, and run another size than was asked for.
            if (size := getattr(self, name)) % 16:
                nearest = max(16, round(size / 16) * 16)
                raise ValueError(f"{name} must be a multiple of 16, such as {nearest}; got {size}")
        if self.depth is not None and not 1 <= self.depth <= self.deepest:
            raise ValueError(f"depth must be from 1 to {self.deepest}, got {self.depth}")
        named = ("random", "pretrained")
        if self.weights not in named and not Path(self.weights).is_dir():
            raise ValueError(f"{unknown('weights', self.weights, named)} Nor is it a folder.")
        if self.weights == "pretrained" and self.repository is None:
            raise ValueError("weights: this model has no pretrained weights; use 'random'")

    @property
    def pretrained_source(self) -> str | None:
        return {"random": None, "pretrained": self.repository}.get(self.weights, self.weights)


@dataclass(frozen=True, kw_only=True)
class FluxOptions(FamilyOptions):
    guidance: float = 3.5
    text_tokens: int = 512

    deepest: ClassVar[int] = 19

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.text_tokens <= 512:
            raise ValueError(f"text_tokens must be from 1 to 512, got {self.text_tokens}")


@dataclass(frozen=True, kw_only=True)
class HunyuanOptions(FamilyOptions):
    prompt: str = "黎明时分悬崖上的灯塔，海浪拍打着礁石"
    guidance: float = 5.0

    deepest: ClassVar[int] = 40

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.depth is not None and self.depth % 2:
            raise ValueError(f"depth must be even, as skips pair the blocks up; got {self.depth}")
