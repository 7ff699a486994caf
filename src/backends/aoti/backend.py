"""The AOTInductor backend."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ... import Call, ConfigError, Target, Unsupported
from ...toolkit.blocks import Block, is_cast_around_calls, run_examples
from ...toolkit.cuda_graphs import CudaGraphed
from ...toolkit.hooks import hooks_of
from ...toolkit.models import observing
from ...toolkit.quantised.checkpoints import format_of
from ...toolkit.signature import Signature, split_call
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
            next(iter(target.calls))  # says so, before anything is changed, if there is no example
            if obstacle := _obstacle(target):
                raise Unsupported(f"torch.export cannot take {target.name}: {obstacle}")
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
        examples = {} if self._saved else dict(_example(target, call) for call in target.calls)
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
            signature, inputs = _example(target, call)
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


def _example(target: Target, call: Call) -> tuple[Signature, list[torch.Tensor]]:
    signature, inputs = split_call(*call)
    if opaque := signature.opaque_types():
        raise Unsupported(
            f"torch.export cannot take {target.name}: it would freeze what is inside arguments "
            f"of the type {' and '.join(opaque)}; use inductor-regional"
        )
    return signature, inputs


def _obstacle(target: Target) -> str | None:
    if is_cast_around_calls(target):
        return "the pipeline casts its weights around each call"
    for layer in target.module.modules():
        if "_hf_hook" in vars(layer):
            return "offloading moves its weights"
        if (quantised := format_of(layer)) and type(layer.weight) is not nn.Parameter:
            return f"its weights are quantised, as {quantised}, in a subclass of Tensor"
        for name in hooks_of(layer):
            return f"diffusers' hook {name} changes its weights or state as it runs"
    return None


def check(options: AotiOptions) -> None:
    Aoti(options)
