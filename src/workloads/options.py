"""Options of the built-in workloads. Imports no torch."""

from dataclasses import InitVar, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from .. import WorkloadOptions
from ..toolkit.options import require_choice, require_positive, unknown
from ..toolkit.pipelines.options import (
    DEFAULT_PROMPT,
    SINGLE_FILE_ADVICE,
    PipelineOptions,
)

OFFERED_TO_FUNCTIONS = ("height", "width", "batch", "steps", "seed", "prompt", "guidance")


@dataclass(frozen=True, kw_only=True)
class SourceOptions(PipelineOptions):
    """Of a model that is given by where it is, and not by a name."""

    source: str
    frames: InitVar[int | None] = None
    """Stored as `call.num_frames`. Row ids hash the fields, so a new one would change them all."""

    def __post_init__(self, frames: int | None) -> None:  # type: ignore[override]
        super().__post_init__()
        if frames is not None:
            if frames < 1:
                raise ValueError(f"frames must be positive, got {frames}")
            object.__setattr__(self, "call", self.call | {"num_frames": frames})


@dataclass(frozen=True, kw_only=True)
class CustomOptions(SourceOptions):
    batch: int | None = None  # type: ignore[assignment]
    """Unset, the function's inputs have whichever batch it gives them."""
    arguments: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self, frames: int | None) -> None:  # type: ignore[override]
        super().__post_init__(frames)
        if frames and "frames" in self.arguments:
            raise ValueError("arguments.frames: workload.frames is set too; give one of them")
        # The result would name one value, and the function would get the other.
        for name in self.arguments.keys() & {"device", "dtype"}:
            raise ValueError(f"arguments.{name}: set run.{name}")
        for name in self.arguments.keys() & OFFERED_TO_FUNCTIONS:
            if getattr(self, name) != getattr(CustomOptions, name):
                raise ValueError(f"arguments.{name}: workload.{name} is set too; give one of them")


@dataclass(frozen=True, kw_only=True)
class HubOptions(SourceOptions):
    weights: str = "pretrained"
    revision: str | None = None
    variant: str | None = None
    trust_remote_code: bool = False
    text_tokens: int | None = None

    def __post_init__(self, frames: int | None) -> None:  # type: ignore[override]
        super().__post_init__(frames)
        require_choice("weights", self.weights, ("pretrained", "random"))
        require_positive(self, "text_tokens")

    @property
    def weights_summary(self) -> str:
        return "seeded random weights" if self.weights == "random" else "pretrained weights"


@dataclass(frozen=True, kw_only=True)
class NamedOptions(PipelineOptions):
    height: int
    width: int
    steps: int
    prompt: str = DEFAULT_PROMPT
    weights: str = "random"
    repository: str | None = None
    """Where pretrained weights come from."""
    depth: int | None = None
    text_encoders: bool = True

    size_multiple: ClassVar[int] = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "depth")
        multiple = self.size_multiple
        for name in ("height", "width"):
            # The pipelines would round it, and run another size than was asked for.
            if (size := getattr(self, name)) % multiple:
                nearest = max(1, round(size / multiple)) * multiple
                raise ValueError(
                    f"{name} must be a multiple of {multiple}, such as {nearest}; got {size}"
                )
        named = ("random", "pretrained")
        if Path(self.weights).is_file():
            raise ValueError(
                f"weights: {self.weights} is a single-file checkpoint. {SINGLE_FILE_ADVICE}"
            )
        if self.weights not in named and not Path(self.weights).is_dir():
            raise ValueError(f"{unknown('weights', self.weights, named)} Nor is it a folder.")
        if self.weights == "pretrained" and self.repository is None:
            raise ValueError("weights: this model has no pretrained weights; use 'random'")

    @property
    def loads_text_encoders(self) -> bool:
        return self.text_encoders and not self.embeddings

    @property
    def pretrained_source(self) -> str | None:
        return {"random": None, "pretrained": self.repository}.get(self.weights, self.weights)


@dataclass(frozen=True, kw_only=True)
class FluxOptions(NamedOptions):
    guidance: float = 3.5
    text_tokens: int = 512

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.text_tokens <= 512:
            raise ValueError(f"text_tokens must be from 1 to 512, got {self.text_tokens}")


@dataclass(frozen=True, kw_only=True)
class HunyuanOptions(NamedOptions):
    prompt: str = "黎明时分悬崖上的灯塔，海浪拍打着礁石"
    guidance: float = 5.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.depth is not None and self.depth % 2:
            raise ValueError(f"depth must be even, as skips pair the blocks up; got {self.depth}")


@dataclass(frozen=True, kw_only=True)
class SdxlOptions(NamedOptions):
    size_multiple: ClassVar[int] = 8


@dataclass(frozen=True, kw_only=True)
class QwenImage21Options(NamedOptions):
    size_multiple: ClassVar[int] = 32


@dataclass(frozen=True, kw_only=True)
class VideoOptions(NamedOptions):
    frames: int

    first_frames: ClassVar[int] = 1
    frame_multiple: ClassVar[int] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "frames")
        first, multiple = self.first_frames, self.frame_multiple
        if self.frames % multiple != first:
            nearest = round((self.frames - first) / multiple) * multiple + first
            raise ValueError(
                f"frames must be {first} more than a multiple of {multiple}, such as {nearest}; "
                f"got {self.frames}"
            )


@dataclass(frozen=True, kw_only=True)
class Ltx2Options(VideoOptions):
    size_multiple: ClassVar[int] = 32
    frame_multiple: ClassVar[int] = 8


@dataclass(frozen=True, kw_only=True)
class MiniMaxOptions(VideoOptions):
    size_multiple: ClassVar[int] = 32
    first_frames: ClassVar[int] = 5
    frame_multiple: ClassVar[int] = 17

    def __post_init__(self) -> None:
        if not 124 <= self.frames <= 345:  # its pipeline makes 5 to 15 seconds
            raise ValueError(f"frames must be from 124 to 345, got {self.frames}")
        if self.batch != 1:
            raise ValueError(f"batch must be 1, as its pipeline takes no other; got {self.batch}")
        if self.steps < 2:
            raise ValueError(f"steps must be at least 2 for its scheduler, got {self.steps}")
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class LumiereOptions(WorkloadOptions):
    height: int = 256
    width: int = 256
    batch: int = 2
    frames: int = 8
    depth: int = 4
    downsamples: int = 3

    def __post_init__(self) -> None:
        require_positive(self, "height", "batch", "frames", "depth", "downsamples")
        if self.width != self.height or self.height % 2**self.downsamples:
            raise ValueError(
                f"height and width must be the same multiple of {2**self.downsamples}, "
                f"got {self.height} and {self.width}"
            )
        if self.frames % 2:
            raise ValueError(f"frames must be even, as the model halves them; got {self.frames}")
