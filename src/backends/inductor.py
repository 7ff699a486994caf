"""`torch.compile` with Inductor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch import nn

from .. import Target
from ..toolkit.blocks import Block
from ..toolkit.cuda_graphs import require_no_cache
from .compiler import Compiler
from .dynamo import Tracer, around_cuda_graph_trees
from .inductor_cache import load_caches, save_caches, using_loaded_caches
from .options import InductorOptions
from .torch_private import is_compile_option, is_freezing, patch_settings


class Inductor(Compiler):
    needs_example = False

    def __init__(self, options: InductorOptions) -> None:
        super().__init__(options)
        self._tracer = Tracer(options)
        self._loaded_precision: str | None = None
        self.is_dynamic = bool(options.dynamic)
        # Patching settings costs time in every call, so it is kept for the few that need it.
        settings = self.inductor_settings
        self._patched = {key: settings[key] for key in settings if not is_compile_option(key)}
        self._passed = {key: settings[key] for key in settings if key not in self._patched}

    @contextmanager
    def settings(self) -> Iterator[None]:
        patch = patch_settings("inductor", self._patched) if self._patched else nullcontext()
        loaded = self._loaded_precision
        caches = using_loaded_caches(loaded) if loaded else nullcontext()
        with self._tracer.settings(), patch, caches:
            yield

    def save(self, folder: Path) -> None:
        super().save(folder)
        save_caches(folder)

    def load(self, folder: Path) -> None:
        super().load(folder)
        self._loaded_precision = load_caches(folder)

    def compile(self, target: Target) -> Callable[..., Any]:
        self._tracer.prepare(target, copies_weights=is_freezing(self.inductor_settings))
        return super().compile(target)

    def compile_whole(self, target: Target, cuda_graphs: bool) -> Callable[..., Any]:
        if cuda_graphs:
            require_no_cache(target.name, target.module, target.is_cached)
        compiled = self._torch_compile(target.module, target.forward, cuda_graphs)
        return around_cuda_graph_trees(compiled, target.device) if cuda_graphs else compiled

    def compile_blocks(self, target: Target, blocks: Sequence[Block]) -> None:
        for module in (block.module for block in blocks):
            module.forward = self._torch_compile(module, module.forward, cuda_graphs=False)

    def _torch_compile(
        self, module: nn.Module, forward: Callable[..., Any], cuda_graphs: bool
    ) -> Callable[..., Any]:
        return self._tracer.compile_around_caches(
            module, forward, options=self._passed | {"triton.cudagraphs": cuda_graphs}
        )


def check(options: InductorOptions) -> None:
    Inductor(options)
