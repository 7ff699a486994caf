"""Export and compile packages, each distinct graph only once."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...toolkit.export import LiveWeights, WeightsAsInputs, eager_output, separate_copies
from ...toolkit.models import attributes_of, digest
from ...toolkit.signature import Signature
from ..torch_private import aoti_compile, aoti_load, size_conditions
from .package import Package, contiguous_strides, with_strides, writable_strides


class PackageBuilder:
    def __init__(self, settings: Mapping[str, Any], dynamic: bool) -> None:
        self.compiled = 0
        self._settings = settings
        self._dynamic = dynamic
        self._scratch = tempfile.TemporaryDirectory(prefix="aoti-")
        self._packages: dict[str, Package] = {}
        self._built_by_graph: dict[str, tuple[Path, str | None]] = {}

    def identity(self, module: nn.Module, method: str, signature: Signature) -> str:
        """Equal for calls that one package can serve, each with its own weights."""
        weights = LiveWeights(module)
        return digest((method, signature, weights.names, weights.layouts, attributes_of(module)))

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
            strides = list(map(contiguous_strides if self._dynamic else writable_strides, inputs))
            examples = list(map(with_strides, separate_copies(inputs), strides))
            output = eager_output(module, method, signature, examples)
            file, conditions = self._compile(WeightsAsInputs(module, method, signature), examples)
            self._packages[identity] = Package(
                file, aoti_load(file, device), None if conditions else strides, output, conditions
            )
        return self._packages[identity]

    def _compile(
        self, flat: WeightsAsInputs, examples: list[torch.Tensor]
    ) -> tuple[Path, str | None]:
        weights = [weight.detach() for weight in flat.weights.current()]
        inputs = (*weights, *examples)
        # Export keeps static whichever sizes the model turns out to depend on.
        free = [dict.fromkeys(range(t.dim()), torch.export.Dim.AUTO) for t in examples]
        shapes = ((*[None] * len(weights), *free),) if self._dynamic else None
        program = torch.export.export(flat, inputs, dynamic_shapes=shapes, strict=False)
        # Blocks that differ only in an attribute they never read, such as their index, give the
        # same graph. Constants are not part of its text, so a graph with any is never shared.
        layouts = [(t.dtype, t.shape, t.stride(), t.device) for t in inputs]
        assumed = size_conditions(program) if self._dynamic else None
        graph = digest((str(program.graph), layouts, assumed))
        if graph in self._built_by_graph:
            return self._built_by_graph[graph]
        self.compiled += 1
        file = Path(self._scratch.name) / f"package-{self.compiled}.pt2"
        aoti_compile(program, file, self._settings)
        built = file, size_conditions(program) if self._dynamic else None
        if not program.constants:
            self._built_by_graph[graph] = built
        return built
