"""Start a backend from an export, on nothing but what that was compiled for."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from ..contract.backend import Target, attribute_of
from ..errors import Unsupported
from ..results.exports import ExportedTarget, read_manifest
from ..results.model import SAVED_FOLDER
from .architecture import CPU_FEATURES, architecture_of, built_with, shapes_of
from .stacked_backend import StackedBackend
from .tensors import tensors_in, weights_in


class Export:
    def __init__(self, folder: Path) -> None:
        self.manifest = read_manifest(folder)
        self._folder = folder

    def load_into(self, backend: StackedBackend, pipeline: Any, targets: Sequence[Target]) -> None:
        """Changes nothing unless every target fits."""
        for target in targets:
            exported = self.manifest.targets[target.name]
            _require_machine(self.manifest.built_with, built_with(target.device))
            if backend.compiler and backend.compiler.saves_only_a_cache:
                architecture = {"class": type(target.module).__name__}
            else:
                architecture = architecture_of(target.module)
            _require_same(target.name, exported.architecture, architecture)
            for args, kwargs in target.calls if target.calls and not backend.is_dynamic else ():
                _require_shapes(target.name, exported, args, kwargs)
        backend.load(self._folder / SAVED_FOLDER)
        # Gradients, like another shape, would make a lazy compiler start over.
        with backend.patches.recording(pipeline):
            for weight in (weight for target in targets for weight in weights_in(target.module)):
                weight.requires_grad_(False)

    def guard(
        self, backend: StackedBackend, name: str, module: torch.nn.Module, method: str
    ) -> None:
        """Hold the compiled method's later calls to the same."""
        method = attribute_of(module, method)
        compiled, exported = getattr(module, method), self.manifest.targets[name]

        @functools.wraps(compiled, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if not backend.is_dynamic:
                _require_shapes(name, exported, args, kwargs)
            # Gradients would make a lazy compiler start over, unless they are really wanted.
            is_wanted = any(tensor.requires_grad for tensor in tensors_in((args, kwargs)))
            is_wanted = is_wanted or (torch.is_grad_enabled() and _is_trainable(module))
            with nullcontext() if is_wanted else torch.no_grad():
                return compiled(*args, **kwargs)

        backend.patches.assign(name, module, method, call)


def _is_trainable(module: torch.nn.Module) -> bool:
    return any(weight.requires_grad for _, weight in module.named_parameters())


def _require_machine(exported: Mapping[str, str], actual: Mapping[str, str]) -> None:
    needed, present = (set(each.get(CPU_FEATURES, "").split()) for each in (exported, actual))
    if missing := sorted(needed - present):
        raise Unsupported(
            f"the export does not fit this machine: its CPU lacks {', '.join(missing)}, which the "
            "compiled code may use; export it on a CPU like this one"
        )
    others = {fact: value for fact, value in exported.items() if fact != CPU_FEATURES}
    _require_same("this process", others, actual)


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
