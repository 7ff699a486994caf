"""The AOTInductor backend."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ... import Call, ConfigError, Target
from ...toolkit.blocks import Block, run_examples
from ...toolkit.cuda_graphs import CudaGraphed
from ...toolkit.export import require_exportable, split_example
from ...toolkit.models import observing
from ...toolkit.signature import Signature
from ..compiler import Compiler
from ..options import AotiOptions
from .builder import PackageBuilder
from .package import PackagedForward
from .package_store import Packages, SavedPackages, save_packages

Examples = Mapping[Signature, Sequence[torch.Tensor]]


class Aoti(Compiler):
    def __init__(self, options: AotiOptions) -> None:
        super().__init__(options)
        if self.inductor_settings.get("freezing"):
            raise ConfigError("freezing would do nothing: these packages take weights as inputs")
        self.is_dynamic = options.dynamic
        self._builder = PackageBuilder(self.inductor_settings, options.dynamic)
        self._saved: SavedPackages | None = None
        self._in_use: dict[str, Packages] = {}

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        for target in () if self._saved else targets:
            require_exportable(target)
        super().check(pipeline, targets)

    def save(self, folder: Path) -> None:
        super().save(folder)
        save_packages(folder, self._in_use)

    def load(self, folder: Path) -> None:
        super().load(folder)
        self._saved = SavedPackages(folder)

    def compile(self, target: Target) -> Callable[..., Any]:
        target.follows |= {"weights", "storage"}  # packages take them as inputs, and check them
        return super().compile(target)

    def compile_whole(self, target: Target, cuda_graphs: bool) -> Callable[..., Any]:
        # A pipeline's last call is the typical one: the first may have other strides.
        examples = {} if self._saved else dict(split_example(target, call) for call in target.calls)
        compiled = self._packaged(target, "", target.method, examples)
        return CudaGraphed(target, compiled) if cuda_graphs else compiled

    def compile_blocks(self, target: Target, blocks: Sequence[Block]) -> None:
        modules = [block.module for block in blocks]
        examples = {} if self._saved else self._block_examples(target, modules)
        paths = {module: path for path, module in target.module.named_modules()}
        for module in modules:
            calls = examples.get(module, {})
            module.forward = self._packaged(target, paths[module], "forward", calls)

    def _packaged(
        self, target: Target, path: str, method: str, examples: Examples
    ) -> Callable[..., Any]:
        module, key = target.module.get_submodule(path), f"{target.name}/{path}"
        compiled_before = self._builder.compiled
        if self._saved:
            self._in_use[key] = self._saved.of(key, target.device)
        else:
            self._in_use[key] = {
                signature: self._builder.package(module, method, signature, inputs, target.device)
                for signature, inputs in examples.items()
            }
        target.graphs += self._builder.compiled - compiled_before
        target.notes["packages_compiled"] = target.graphs
        forward = PackagedForward(type(module).__name__, module, self._in_use[key])
        return functools.update_wrapper(forward, getattr(module, method), updated=())

    def _block_examples(self, target: Target, blocks: list[nn.Module]) -> dict[nn.Module, Examples]:
        """Blocks that share a package share one example, the last that any of them got.

        That keeps one set of activations alive instead of one for each block, and it is the
        typical one: FLUX's first single block gets whole tensors, and the other 37 get slices.
        """
        latest: dict[str, Sequence[torch.Tensor]] = {}
        identities: dict[nn.Module, dict[Signature, str]] = {block: {} for block in blocks}

        def observe(block: nn.Module, call: Call) -> None:
            signature, inputs = split_example(target, call)
            if signature not in identities[block]:
                identities[block][signature] = self._builder.identity(block, "forward", signature)
            latest[identities[block][signature]] = inputs

        with ExitStack() as stack:
            for block in blocks:
                stack.enter_context(observing(block, "forward", functools.partial(observe, block)))
            run_examples(target)
        return {
            block: {signature: latest[identity] for signature, identity in calls.items()}
            for block, calls in identities.items()
        }


def check(options: AotiOptions) -> None:
    Aoti(options)
