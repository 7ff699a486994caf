"""Export and compile packages, each distinct graph only once."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...core.tensors import copied
from ...core.torch_private import aoti_compile, aoti_load
from ..signature import Signature, split
from .package import Package, with_strides, writable_strides
from .weights import LiveWeights, attributes_of


class PackageBuilder:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.compiled = 0
        self._settings = settings
        self._scratch = tempfile.TemporaryDirectory(prefix="aoti-")
        self._folder = Path(self._scratch.name)
        self._packages: dict[str, Package] = {}
        self._files_by_graph: dict[str, Path] = {}

    def save(self, folder: Path) -> None:
        shutil.copytree(self._folder, folder, dirs_exist_ok=True)

    def load(self, folder: Path) -> None:
        shutil.copytree(folder, self._folder, dirs_exist_ok=True)

    def identity(self, module: nn.Module, method: str, signature: Signature) -> str:
        """Equal for calls that one package can serve, each with its own weights."""
        weights = LiveWeights(module)
        facts = (method, signature, weights.names, weights.layouts, attributes_of(module))
        return _digest((torch.__version__, sorted(self._settings.items()), facts))

    def package(
        self,
        module: nn.Module,
        method: str,
        signature: Signature,
        inputs: Sequence[torch.Tensor],
        device: torch.device,
    ) -> Package:
        identity = self.identity(module, method, signature)
        if identity not in self._packages:
            strides = [writable_strides(tensor) for tensor in inputs]
            examples = list(map(with_strides, copied(inputs), strides))
            args, kwargs = signature.filled(copied(examples))
            output, _ = split(getattr(module, method)(*args, **kwargs))
            file = self._folder / f"{_digest((identity, strides))}.pt2"
            if not file.exists():
                self._compile(_WeightsAsInputs(module, method, signature), examples, file)
            self._packages[identity] = Package(aoti_load(file, device), strides, output)
        return self._packages[identity]

    def _compile(self, flat: "_WeightsAsInputs", examples: list[torch.Tensor], file: Path) -> None:
        inputs = (*(weight.detach() for weight in flat.weights.current()), *examples)
        program = torch.export.export(flat, inputs, strict=False)
        # Blocks that differ only in an attribute they never read, such as their index, give the
        # same graph. Constants are not part of its text, so a graph with any is never shared.
        layouts = [(t.dtype, t.shape, t.stride(), t.device) for t in inputs]
        graph = _digest((str(program.graph), layouts))
        if graph in self._files_by_graph:
            shutil.copyfile(self._files_by_graph[graph], file)
        else:
            aoti_compile(program, file, self._settings)
            self.compiled += 1
            if not program.constants:
                self._files_by_graph[graph] = file


class _WeightsAsInputs(nn.Module):
    """A module's method as a function from tensors to tensors, its weights first.

    With no weights among its constants, a package is small, nothing of one block can be folded
    into code that the others share, and one loaded library serves them all.
    """

    def __init__(self, module: nn.Module, method: str, signature: Signature) -> None:
        super().__init__()
        self.weights = LiveWeights(module)
        self._signature = signature
        # In a closure, so that export does not take the module for a child and lift its weights.
        caller = _MethodCaller(module, getattr(module, method))
        self._call: Callable[..., Any] = lambda weights, args, kwargs: torch.func.functional_call(
            caller, weights, args, kwargs, tie_weights=False
        )

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        names = [f"module.{name}" for name in self.weights.names]
        weights = dict(zip(names, tensors[: len(names)], strict=True))
        args, kwargs = self._signature.filled(tensors[len(names) :])
        return tuple(split(self._call(weights, args, kwargs))[1])


class _MethodCaller(nn.Module):
    """`functional_call` can only call `forward`, and would run the module's hooks again."""

    def __init__(self, module: nn.Module, method: Callable[..., Any]) -> None:
        super().__init__()
        self.module = module
        self.forward = method


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]
