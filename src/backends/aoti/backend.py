"""The AOTInductor backend."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ... import Call, ConfigError, Target
from ...core.capture import observing
from ..blocks import Block, run_examples
from ..compiler import Compiler
from ..cuda_graphs import CudaGraphed
from ..options import AotiOptions
from ..signature import Signature, split_call
from .builder import PackageBuilder
from .package import PackagedForward

Examples = Mapping[Signature, Sequence[torch.Tensor]]


class Aoti(Compiler):
    def __init__(self, options: AotiOptions) -> None:
        super().__init__(options)
        if self.inductor_settings.get("freezing"):
            raise ConfigError("freezing would do nothing: these packages take weights as inputs")
        self._builder = PackageBuilder(self.inductor_settings)

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        for target in targets:
            next(iter(target.calls))  # says so, before anything is changed, if there is no example
        super().check(pipeline, targets)

    def save(self, folder: Path) -> None:
        self._builder.save(folder)

    def load(self, folder: Path) -> None:
        self._builder.load(folder)

    def compile_whole(self, target: Target, cuda_graphs: bool) -> Callable[..., Any]:
        # A pipeline's last call is the typical one: the first may have other strides.
        examples = dict(split_call(*call) for call in target.calls)
        compiled = self._packaged(target, target.module, target.method, examples)
        return CudaGraphed(target.name, compiled) if cuda_graphs else compiled

    def compile_blocks(self, target: Target, blocks: Sequence[Block]) -> None:
        examples = self._block_examples(target, [block.module for block in blocks])
        for module, calls in examples.items():
            module.forward = self._packaged(target, module, "forward", calls)

    def _packaged(
        self, target: Target, module: nn.Module, method: str, examples: Examples
    ) -> Callable[..., Any]:
        compiled_before = self._builder.compiled
        packages = {
            signature: self._builder.package(module, method, signature, inputs, target.device)
            for signature, inputs in examples.items()
        }
        newly_compiled = self._builder.compiled - compiled_before
        target.notes["packages_compiled"] = (
            target.notes.get("packages_compiled", 0) + newly_compiled
        )
        forward = PackagedForward(type(module).__name__, module, packages)
        return functools.update_wrapper(forward, getattr(module, method), updated=())

    def _block_examples(self, target: Target, blocks: list[nn.Module]) -> dict[nn.Module, Examples]:
        """Blocks that share a package share one example, the last that any of them got.

        That keeps one set of activations alive instead of one for each block, and it is the
        typical one: FLUX's first single block gets whole tensors, and the other 37 get slices.
        """
        latest: dict[str, Sequence[torch.Tensor]] = {}
        identities: dict[nn.Module, dict[Signature, str]] = {block: {} for block in blocks}

        def observe(block: nn.Module, call: Call) -> None:
            signature, inputs = split_call(*call)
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
