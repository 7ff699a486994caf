"""The backend: which family a target belongs to, and whether it can be fused."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from ... import Backend, ConfigError, FamilySpec, Target, UnknownTarget, Unsupported
from ...kernels.launching import compiling_threads
from ...toolkit.blocks import matches
from ...toolkit.families import family_specs, load_family
from ...toolkit.fused import Family
from ...toolkit.options import missing_requirements
from ..options import FusedOptions
from ..surroundings import speed_up_surroundings
from ..toolchain import triton_obstacle
from .denoiser import FusedDenoiser
from .model import FusedModel
from .placement import Room
from .triton_cache import load_kernels, save_kernels

ANY_MODEL = "fast-pipeline+fp8-linear+fp8-attention+inductor-regional"


class Fused(Backend):
    must_compile = True
    is_dynamic = True
    saves_only_a_cache = True
    needs_example = False
    options: FusedOptions

    def __init__(self, options: FusedOptions) -> None:
        super().__init__(options)
        self.places_weights = options.is_offloaded
        self._models: dict[str, FusedModel] = {}
        self._rooms: dict[str, Room] = {}
        self._has_pipeline = False

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        self._has_pipeline = hasattr(pipeline, "components")
        for target in targets:
            if lack := triton_obstacle(target.device.type):
                raise Unsupported(f"{target.name} is on {target.device}, and fusing it {lack}")
        paths = [path for target in targets for path in self._model_of(target).linear_layers]
        for pattern in self.options.skip:
            if not any(matches(path, pattern) for path in paths):
                raise ConfigError(f"skip: {pattern!r} matches no linear layer of a block")

    def compile(self, target: Target) -> Callable[..., Any]:
        with self._checking([target]):
            return self._model_of(target).fuse(target, self._rooms.get(target.name))

    def save(self, folder: Path) -> None:
        save_kernels(folder)

    def load(self, folder: Path) -> None:
        load_kernels(folder)

    def compile_pipeline(self, pipeline: Any, targets: Sequence[Target]) -> None:
        if self.places_weights:
            self._rooms = Room.of(pipeline, targets)
        with self._checking(targets):
            super().compile_pipeline(pipeline, targets)
        if self.options.fast_pipeline is not False and hasattr(pipeline, "components"):
            speed_up_surroundings(pipeline, targets)
        self._models.clear()  # or each target would keep the others alive
        for target in targets:
            if change := self._family_of(target).pipelines.get(type(pipeline).__name__):
                change(pipeline)

    @contextmanager
    def _checking(self, targets: Sequence[Target]) -> Iterator[None]:
        with compiling_threads() as pool:
            for target in targets:
                self._model_of(target).begin_checks(pool)
            yield

    def _model_of(self, target: Target) -> FusedModel:
        if target.name not in self._models:
            family = self._family_of(target)
            kind = FusedDenoiser if family.method == "forward" else FusedModel
            self._models[target.name] = kind(target, family, self.options)
        return self._models[target.name]

    def _family_of(self, target: Target) -> Family:
        name = type(target.module).__name__
        if name in self._specs and (lack := missing_requirements(self._specs[name].requires)):
            raise Unsupported(f"{target.name}: fusing {name} {lack}")
        family: Family | None = load_family(self._specs[name]) if name in self._specs else None
        if family is None or family.method != target.method:
            stack = ANY_MODEL if self._has_pipeline else ANY_MODEL.removeprefix("fast-pipeline+")
            has_denoiser = any(isinstance(each, FusedDenoiser) for each in self._models.values())
            is_denoiser = target.method == "forward" and not has_denoiser
            advice = f"; the stack {stack} needs none" if is_denoiser else ""
            raise UnknownTarget(
                f"{target.name}: the fused backends have no code for {name}.{target.method}{advice}"
            )
        return family

    @cached_property
    def _specs(self) -> dict[str, FamilySpec]:
        """By the name of a model's class. A plugin's come last, and so replace ours."""
        return {name: spec for spec in family_specs() for name in spec.models}
