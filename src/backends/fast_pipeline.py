"""The stage: text encoders, post-processing, and a decoder that the fused backends know."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from .. import Backend, BackendOptions, Target, Unsupported
from ..toolkit.options import missing_requirements
from .options import FUSED_REQUIRES, FusedOptions
from .surroundings import speed_up_surroundings
from .toolchain import fused_obstacle


class FastPipeline(Backend):
    needs_example = False

    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        self._decoders: set[str] = set()

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        if not hasattr(pipeline, "components"):
            raise Unsupported("fast-pipeline needs a diffusers pipeline, and this is a module")

    def claims(self, target: Target) -> bool:
        if target.method == "forward":
            return False
        try:
            if lack := missing_requirements(FUSED_REQUIRES) or fused_obstacle(target.device.type):
                raise Unsupported(f"fusing it {lack}")
            self._fused.check(None, [target])
        except Unsupported as refusal:
            target.notes["not_fused"] = str(refusal)
            return False
        self._decoders.add(target.name)
        return True

    def compile_pipeline(self, pipeline: Any, targets: Sequence[Target]) -> None:
        speed_up_surroundings(pipeline, targets)
        super().compile_pipeline(pipeline, [t for t in targets if t.name in self._decoders])

    def compile(self, target: Target) -> Callable[..., Any]:
        target.notes["compiled_by"] = "fast-pipeline"
        return self._fused.compile(target)

    def save(self, folder: Path) -> None:
        if self._decoders:
            self._fused.save(folder)

    def load(self, folder: Path) -> None:
        self._fused.load(folder)

    @cached_property
    def _fused(self) -> Backend:
        from .fused.backend import Fused  # which needs Triton

        return Fused(FusedOptions(fp8=False, int8=False))
