"""Refuse to run an export on anything but what it was compiled for."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..contract.backend import Target
from ..errors import Unsupported
from ..results.exports import ExportedTarget, Manifest
from ..worker.environment import built_with
from .architecture import architecture_of, shapes_of


def require_fit(manifest: Manifest, target: Target, any_shape: bool) -> None:
    exported = manifest.targets[target.name]
    _require_same("this process", manifest.built_with, built_with(target.device))
    _require_same(target.name, exported.architecture, architecture_of(target.module))
    for args, kwargs in target.calls if target.calls and not any_shape else ():
        _require_shapes(target.name, exported, args, kwargs)


def as_exported(
    name: str, exported: ExportedTarget, compiled: Callable[..., Any], any_shape: bool
) -> Callable[..., Any]:
    """Gradients, like another shape, would make a lazy compiler start over."""

    @functools.wraps(compiled, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not any_shape:
            _require_shapes(name, exported, args, kwargs)
        with torch.no_grad():
            return compiled(*args, **kwargs)

    return call


def _require_same(subject: str, exported: Mapping[str, str], actual: Mapping[str, str]) -> None:
    for fact, value in exported.items():
        if actual.get(fact, value) != value:
            raise Unsupported(
                f"the export does not fit {subject}: its {fact} is {actual[fact]}, "
                f"and the export was compiled for {value}"
            )


def _require_shapes(name: str, exported: ExportedTarget, args: Any, kwargs: dict[str, Any]) -> None:
    if (shapes := shapes_of(args, kwargs)) not in exported.inputs:
        raise Unsupported(
            f"the export does not fit these shapes: {name} got {', '.join(shapes)}, "
            f"and was compiled for {', '.join(exported.inputs[0])}"
        )
