"""Hand a pipeline to a backend."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..contract.backend import Backend, Call, Target, TargetChoice
from ..contract.workload import Part
from ..errors import BenchError, ConfigError, Unsupported, summarise, unknown
from ..protocol import Recipe


def choose_parts(parts: Sequence[Part], choice: TargetChoice) -> list[Part]:
    if isinstance(choice, str):
        return [part for part in parts if part.default or choice == "all"]
    by_name = {part.name: part for part in parts}
    for name in choice:
        if name not in by_name:
            raise ConfigError(unknown("target", name, by_name))
    return [part for part in parts if part.name in choice]


def load_backend(recipe: Recipe) -> Backend:
    try:
        backend_type = recipe.load_factory()
    except ImportError as error:
        raise Unsupported(f"cannot be imported: {summarise(error)}") from error
    backend: Backend = backend_type(recipe.load_options())
    return backend


def make_target(pipeline: Any, part: Part, calls: list[Call], device: torch.device) -> Target:
    module = part.module(pipeline)
    return Target(part.name, module, part.method, getattr(module, part.method), calls, device)


def apply_backend(
    backend: Backend, pipeline: Any, parts: Sequence[Part], targets: Sequence[Target]
) -> None:
    """Compile in place. The backend's settings then hold during calls of the parts, only."""
    backend.check(pipeline, targets)
    with backend.settings():
        backend.compile_pipeline(pipeline, targets)
    for part in parts:
        module = part.module(pipeline)
        compiled = getattr(module, part.method)
        if not callable(compiled):
            raise BenchError(f"compile() returned {compiled!r} for {part.name}, not a callable")
        setattr(module, part.method, _under_settings(backend, compiled))


def _under_settings(backend: Backend, compiled: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compiled, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        with backend.settings():
            return compiled(*args, **kwargs)

    return call
