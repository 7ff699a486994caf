"""Hand a pipeline to a backend."""

import functools
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from ..contract.backend import Backend, Call, Target, TargetChoice, attribute_of
from ..contract.workload import Part
from ..errors import BenchError, ConfigError, Unsupported, summarise, unknown
from ..protocol import Recipe
from .capture import Recording
from .guard import Edits, guard_regions, guarded


def choose_parts(parts: Sequence[Part], choice: TargetChoice) -> list[Part]:
    if isinstance(choice, str):
        return [part for part in parts if part.default or choice == "all"]
    by_name = {part.name: part for part in parts}
    for name in choice:
        if name not in by_name:
            raise ConfigError(unknown("target", name, by_name))
    return [part for part in parts if part.name in choice]


def with_loop_as_default(parts: Sequence[Part], step: str, calls: Sequence[str]) -> list[Part]:
    """Whatever runs between two steps is a default target. `calls` are names, in their order."""
    steps = [index for index, name in enumerate(calls) if name == step]
    in_loop = set(calls[steps[0] : steps[-1]]) - {step} if steps else set()
    return [replace(part, default=True) if part.name in in_loop else part for part in parts]


def dispensable(
    parts: Sequence[Part], choice: TargetChoice, step: str, calls: Sequence[str]
) -> set[str]:
    """Defaults outside the denoising loop, such as a decoder: a backend may leave them eager."""
    if isinstance(choice, list):
        return set()
    others = (part for part in parts if part.default and part.name != step)
    return {p.name for p in others if p.method != "forward" or calls.count(p.name) == 1}


def load_backend(recipe: Recipe) -> Backend:
    try:
        backend_type = recipe.load_factory()
    except ImportError as error:
        raise Unsupported(f"cannot be imported: {summarise(error)}") from error
    backend: Backend = backend_type(recipe.load_options())
    return backend


def make_target(pipeline: Any, part: Part, calls: list[Call], device: torch.device) -> Target:
    module = part.module(pipeline)
    forward = getattr(module, attribute_of(module, part.method))
    return Target(part.name, module, part.method, forward, calls, device)


def apply_backend(
    backend: Backend,
    pipeline: Any,
    parts: Sequence[Part],
    targets: Sequence[Target],
    optional: Collection[str] = (),
) -> dict[str, str]:
    """Compile in place. The backend's settings and the guard then surround each call of the parts.

    Returns the `optional` targets that the backend refuses, each with its reason.
    """
    refused = _refusals(backend, pipeline, targets, optional)
    taken = {p: t for p, t in zip(parts, targets, strict=True) if p.name not in refused}
    edits = {part: Edits(target) for part, target in taken.items()}
    with backend.settings():
        backend.compile_pipeline(pipeline, list(taken.values()))
    for part in taken:
        edits[part].read(part.module(pipeline))
    # Inner targets first, since the guard of an outer one would take theirs for a change.
    for part in sorted(taken, key=lambda part: -part.path.count(".")):
        module, target = part.module(pipeline), taken[part]
        entries = [each.method for each in taken if each.module(pipeline) is module]
        attribute = attribute_of(module, part.method)
        compiled = getattr(module, attribute)
        if not callable(compiled):
            raise BenchError(f"compile() returned {compiled!r} for {part.name}, not a callable")
        with backend.settings():
            guard_regions(target, module, edits[part])
        setattr(
            module,
            attribute,
            guarded(target, module, edits[part], _under(backend, compiled), entries),
        )
    return refused


def autocast_of(recording: Recording, device: torch.device) -> AbstractContextManager[object]:
    """To compile under, if the example ran under it."""
    dtype = recording.autocast.get(device.type)
    return torch.autocast(device.type, dtype, cache_enabled=False) if dtype else nullcontext()


def _refusals(
    backend: Backend, pipeline: Any, targets: Sequence[Target], optional: Collection[str]
) -> dict[str, str]:
    required = [target for target in targets if target.name not in optional]
    try:
        backend.check(pipeline, targets)
        return {}
    except Unsupported:
        if len(required) == len(targets):
            raise
    backend.check(pipeline, required)
    refused = {}
    for target in (target for target in targets if target.name in optional):
        try:
            backend.check(pipeline, [*required, target])
        except Unsupported as error:
            refused[target.name] = summarise(error)
    return refused


def _under(backend: Backend, compiled: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compiled, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        with backend.settings():
            return compiled(*args, **kwargs)

    return call
