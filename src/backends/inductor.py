"""`torch.compile` with Inductor."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .. import Target
from ..core.torch_private import patch_settings, tree_map_only
from .blocks import Block
from .compiler import Compiler
from .keep_eager import KeptEager
from .options import InductorOptions
from .settings import checked_settings


class Inductor(Compiler):
    def __init__(self, options: InductorOptions) -> None:
        super().__init__(options)
        self._dynamo_settings = checked_settings("dynamo", options.dynamo)

    @functools.cached_property
    def _kept_eager(self) -> KeptEager:
        # Not before the model is built, which imports the modules that refer to these functions.
        return KeptEager(self.options.keep_eager)

    @contextmanager
    def settings(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._dynamo_settings:
                stack.enter_context(patch_settings("dynamo", self._dynamo_settings))
            # Dynamo reads some of these, such as freezing, before Inductor is given its options.
            if self.inductor_settings:
                stack.enter_context(patch_settings("inductor", self.inductor_settings))
            if self.options.keep_eager:
                stack.enter_context(self._kept_eager.applied())
            yield

    def compile_whole(self, target: Target, cuda_graphs: bool) -> Callable[..., Any]:
        compiled = self._torch_compile(target.forward, cuda_graphs)
        return _with_lasting_outputs(compiled) if cuda_graphs else compiled

    def compile_blocks(self, target: Target, blocks: Sequence[Block]) -> None:
        for block in blocks:
            block.module.forward = self._torch_compile(block.module.forward, cuda_graphs=False)

    def _torch_compile(self, function: Callable[..., Any], cuda_graphs: bool) -> Callable[..., Any]:
        return torch.compile(
            function,
            fullgraph=self.options.fullgraph,
            dynamic=self.options.dynamic,
            options={"triton.cudagraphs": cuda_graphs},
        )


def check(options: InductorOptions) -> None:
    Inductor(options)
    KeptEager(options.keep_eager)


def _with_lasting_outputs(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """A pipeline may call its denoiser twice before it reads either result."""

    @functools.wraps(compiled, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return tree_map_only(torch.Tensor, torch.clone, compiled(*args, **kwargs))

    return call
