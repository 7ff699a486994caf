"""Apply a backend to the caller's own pipeline, and take it off again."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar, cast

from ..core.contract.backend import Call
from ..core.contract.workload import Part
from ..core.errors import ConfigError, Unsupported
from ..core.models.variables import temporary_variables

if TYPE_CHECKING:
    from torch import Tensor

    from ..core.models.capture import Recording
    from ..core.planning.stacks import Stack
    from ..core.results.exports import Manifest
    from ..core.tuning.loading import TunedRecipe

P = TypeVar("P")

Example: TypeAlias = "Mapping[str, Any] | Sequence[Any] | Tensor | Callable[[], object]"


def optimize(
    pipeline: P,
    backend: str | None = None,
    *,
    example: Example | None = None,
    saved: str | os.PathLike[str] | None = None,
    recipe: str | os.PathLike[str] | None = None,
    **options: Any,
) -> P:
    """Compile a diffusers pipeline or an `nn.Module` in place, and return it.

    `example` is one real call: its keyword arguments, its positional arguments, or a function
    that makes it. It is run once, eagerly, for backends that build from example inputs.
    `backend` may be a stack, such as `int8-linear+inductor`, and `options` are its stages'.
    Compilers that are lazy do their work on the next call.
    `saved` is a folder from `export`, with the backend and its options. It needs no example.
    `recipe` is a file from `tune`, which also brings the backend and its options. It is refused
    on another architecture and, if it skips work, in a generation with another number of steps.
    """
    import torch

    from ..core.models.applied import mark, undone_on_failure
    from ..core.models.load_export import Export
    from ..core.models.offloading import anchor_forwards
    from ..core.models.stacked_backend import StackedBackend
    from ..core.models.targets import (
        autocast_of,
        choose_parts,
        implicit_targets,
        make_target,
        optional_targets,
        with_loop_as_default,
    )

    export = Export(Path(saved)) if saved else None
    manifest = export.manifest if export else None
    if recipe and (backend or saved or options):
        raise ConfigError("a recipe brings its own backend and options; change them in the file")
    stack, tuned = _choose_stack(backend, options, manifest, recipe)
    holder, all_parts = _parts_of(pipeline, next(iter(manifest.targets)) if manifest else "model")
    choice, step = stack.targets, all_parts[0].name
    _require_fit(holder, choose_parts(all_parts, choice), stack)
    if tuned:
        _hold_to_recipe(tuned, step, all_parts[0].module(holder))
    for part in all_parts:
        anchor_forwards(part.module(holder))

    with torch.no_grad(), temporary_variables(stack.env):
        stages = StackedBackend.from_factories(stack.factory_refs)
        if tuned and stack.skips_work:
            stages.check_steps = partial(tuned.require_steps, _default_steps(pipeline))
        recordings, order = _run_example(pipeline, holder, all_parts, example)
        parts = choose_parts(with_loop_as_default(all_parts, step, order), choice)
        left_eager = {} if example is None else _never_called(parts, order, choice)
        parts = [part for part in parts if part.name not in left_eager]
        targets = [
            make_target(holder, part, calls, _device_of(part.module(holder), stack))
            for part in parts
            for calls in [recordings[part.name].calls if recordings else _NoExample(stack.name)]
        ]
        optional, first = optional_targets(parts, choice, step, order), targets[0]
        autocast = (
            autocast_of(recordings[first.name], first.device) if recordings else nullcontext()
        )
        with undone_on_failure(stack.name, holder, parts, stages.patches):
            if export:
                export.load_into(stages, holder, targets)
            with autocast:
                left_eager |= stages.apply(
                    holder, parts, targets, optional, implicit_targets(parts, choice, step)
                )
    parts = [part for part in parts if part.name not in left_eager]
    if export:
        for part in parts:
            export.guard(stages, part.name, part.module(holder), part.method)
    if stack.is_baseline:
        stages.patches.undoing()()
    else:
        mark(stack.name, holder, parts, stages.patches)
    for name, reason in left_eager.items():
        warnings.warn(f"{name} is left eager: {reason}", stacklevel=2)
    for warning in dict.fromkeys(each for target in targets for each in target.warnings):
        warnings.warn(warning, stacklevel=2)
    return pipeline if holder is pipeline else cast(P, holder.model)


def restore(pipeline: P) -> P:
    """Undo `optimize` in place, and return the pipeline or module.

    Where a backend has freed or overwritten the original weights, it raises `Unsupported` and
    changes nothing.
    """
    from ..core.models.applied import restore_all

    holder, parts = _parts_of(pipeline, "model")
    restored = restore_all([part.module(holder) for part in parts])
    return pipeline if holder is pipeline else cast(P, restored[0])


def _require_fit(holder: Any, parts: Sequence[Part], stack: Stack) -> None:
    from ..core.models.applied import applied_to

    for part in parts:
        if applied := applied_to(part.module(holder)):
            raise Unsupported(f"{part.name} already runs under {applied.backend}; restore it first")
        if (device := _device_of(part.module(holder), stack).type) not in stack.devices:
            raise Unsupported(f"{stack.name} does not run on {device}, where {part.name} is")


def _hold_to_recipe(recipe: TunedRecipe, name: str, module: Any) -> None:
    recipe.require_model(name, module)
    dtypes = {str(weight.dtype).removeprefix("torch.") for weight in module.parameters()}
    if recipe.dtype and recipe.dtype not in dtypes:
        problem = f"{recipe.file} was measured in {recipe.dtype}, and {name} is not in it"
        warnings.warn(problem, stacklevel=3)


def _default_steps(pipeline: Any) -> int | None:
    from ..toolkit.pipelines.call import parameters_of

    parameters = parameters_of(pipeline) if callable(pipeline) else {}
    default = getattr(parameters.get("num_inference_steps"), "default", None)
    return default if isinstance(default, int) else None


def _never_called(parts: Sequence[Part], order: Sequence[str], choice: object) -> dict[str, str]:
    names = [part.name for part in parts if part.name not in order]
    if names and (isinstance(choice, list) or len(names) == len(parts)):
        raise ConfigError(f"the example never calls {names[0]}; leave it out of targets")
    return dict.fromkeys(names, "the example never calls it")


def _choose_stack(
    name: str | None,
    options: Mapping[str, Any],
    manifest: Manifest | None,
    recipe: str | os.PathLike[str] | None,
) -> tuple[Stack, TunedRecipe | None]:
    from ..core.planning.availability import missing_requirements
    from ..core.planning.stacks import Stack
    from ..core.registry import Registry

    registry, tuned = Registry(), None
    if recipe:
        from ..core.tuning.loading import load_recipe

        tuned = load_recipe(Path(recipe), registry)
        stack = tuned.stack
    elif manifest:
        stack = Stack.named(manifest.backend, registry)
        if options or (name and Stack.named(name, registry).name != stack.name):
            raise ConfigError(f"this export is of {manifest.backend}, and brings its own options")
        options = manifest.options | {"targets": list(manifest.targets)}
    elif name is None:
        raise ConfigError("name a backend, or give a recipe= or an export as saved=")
    else:
        stack = Stack.named(name, registry)
    if missing := missing_requirements(stack.requires):
        raise Unsupported(f"{stack.name} {missing}")
    return stack.with_options(options, "options"), tuned


def _parts_of(pipeline: Any, name_of_a_module: str) -> tuple[Any, Sequence[Part]]:
    import torch

    from ..toolkit.pipelines.parts import find_parts

    if isinstance(pipeline, torch.nn.Module):
        return SimpleNamespace(model=pipeline), [Part(name_of_a_module, "model")]
    if not hasattr(pipeline, "components"):
        raise ConfigError(
            f"expected a diffusers pipeline or a module, got {type(pipeline).__name__}"
        )
    return pipeline, find_parts(pipeline)


def _device_of(module: Any, stack: Stack) -> Any:
    """Where it will run."""
    import torch

    from ..core.models.offloading import offloading_device
    from ..core.models.tensors import weights_in

    device = next((weight.device for weight in weights_in(module)), torch.get_default_device())
    if offloaded := offloading_device(module):
        device = offloaded
    elif device.type == "cpu" and any(spec.takes_host_models for spec in stack.specs):
        device = torch.device("cuda") if torch.cuda.is_available() else device
    return torch.empty(0, device=device).device  # with its index


def _run_example(
    pipeline: Any, holder: Any, parts: Sequence[Part], example: Example | None
) -> tuple[dict[str, Recording], list[str]]:
    """By name, and the names in the order of their calls."""
    import torch

    from ..core.models.capture import recording

    if example is None:
        return {}, []
    order: list[str] = []
    with recording({p.name: (p.module(holder), p.method) for p in parts}, order) as recordings:
        if isinstance(example, Mapping):
            pipeline(**example)
        elif isinstance(example, tuple | list):
            pipeline(*example)
        elif isinstance(example, torch.Tensor):
            pipeline(example)
        elif callable(example):
            example()
        else:
            raise ConfigError(
                "example must be a dict, a tensor, a tuple of arguments or a function"
            )
    return recordings, order


class _NoExample(list[Call]):
    """An empty list that says what is missing, to the backends that turn out to read it."""

    def __init__(self, backend: str) -> None:
        self._backend = backend

    def _refuse(self, *_: Any) -> NoReturn:
        raise ConfigError(
            f"{self._backend} builds from example inputs; "
            'pass one real call, such as example={"prompt": "a cat"}'
        )

    __iter__ = __getitem__ = _refuse
