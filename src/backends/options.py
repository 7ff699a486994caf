"""Options of the built-in compilers. Imports no torch."""

from dataclasses import dataclass, field
from typing import Any

from .. import BackendOptions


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
    pass


@dataclass(frozen=True, kw_only=True)
class InductorOptions(CompilerOptions):
    fullgraph: bool = False
    dynamic: bool | None = None
    dynamo: dict[str, Any] = field(default_factory=dict)
    keep_eager: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.fullgraph and self.keep_eager:
            raise ValueError("keep_eager breaks the graph, so it needs fullgraph = false")
