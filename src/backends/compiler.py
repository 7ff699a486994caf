"""What Inductor and AOTInductor share: preparing a model, choosing regions, CUDA graphs."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import Backend, BenchError, Target
from ..toolkit.blocks import Block, refuse_frame_loop, repeated_blocks, run_examples
from ..toolkit.cuda_graphs import CudaGraphed, require_capturable
from ..toolkit.models import LayerCounter
from ..toolkit.signature import split
from .options import CompilerOptions
from .prepare import fuse_qkv, require_fusable, to_channels_last
from .settings import inductor_settings
from .torch_private import share_ptxas_with_compile_workers

_REGIONS_FILE = "regions.json"


class Compiler(Backend, ABC):
    must_compile = True

    def __init__(self, options: CompilerOptions) -> None:
        super().__init__(options)
        self.inductor_settings = inductor_settings(options.mode, options.config)
        implied = self.inductor_settings.pop("triton.cudagraphs", False)
        self._wants_cuda_graphs = implied if options.cuda_graphs is None else options.cuda_graphs
        self._autotunes = any(on for k, on in self.inductor_settings.items() if "max_autotune" in k)
        self._regions: dict[str, list[str]] = {}

    @abstractmethod
    def compile_whole(self, target: Target, cuda_graphs: bool) -> Callable[..., Any]:
        """Return the compiled `target.forward`."""

    @abstractmethod
    def compile_blocks(self, target: Target, blocks: Sequence[Block]) -> None:
        """Replace the `forward` of each block."""

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        for target in targets:
            if self.options.cuda_graphs:
                # Without an example, all that is known of the inputs is their device.
                inputs = [*target.calls] if target.calls else torch.empty(0, device=target.device)
                require_capturable(target.name, split(inputs)[0])
            refuse_frame_loop(pipeline, target, self.options.targets)
        if self.options.fuse_qkv:
            require_fusable(targets)

    def save(self, folder: Path) -> None:
        (folder / _REGIONS_FILE).write_text(json.dumps(self._regions))

    def load(self, folder: Path) -> None:
        self._regions = json.loads((folder / _REGIONS_FILE).read_bytes())

    def compile(self, target: Target) -> Callable[..., Any]:
        self._prepare(target)
        if target.device.type == "cuda" and self._autotunes:
            share_ptxas_with_compile_workers()
        cuda_graphs = self._wants_cuda_graphs and target.device.type == "cuda"
        blocks = self._blocks(target)
        target.notes["cuda_graphs"] = cuda_graphs
        target.notes["regions"] = f"{len(blocks)} blocks" if blocks else "whole"
        if not blocks:
            return self.compile_whole(target, cuda_graphs)
        if not cuda_graphs:
            self.compile_blocks(target, blocks)
            return target.forward
        if target.calls:
            self._compile_blocks_with_proof(target, blocks)
        else:
            self.compile_blocks(target, blocks)
        # One graph around all blocks: a graph for each would overwrite its neighbour's output.
        return CudaGraphed(target, target.forward)

    def _blocks(self, target: Target) -> list[Block]:
        """Finding them takes example calls, which a process that loads saved work has none of."""
        if target.name not in self._regions:
            found = {b.module for b in repeated_blocks(target)} if self.options.regional else set()
            paths = [path for path, module in target.module.named_modules() if module in found]
            self._regions[target.name] = paths
            if self.options.regional and self.needs_example is False:
                unaided = repeated_blocks(replace(target, calls=[]))
                self.needs_example = found != {block.module for block in unaided}
        return [Block(target.module.get_submodule(path)) for path in self._regions[target.name]]

    def _compile_blocks_with_proof(self, target: Target, blocks: Sequence[Block]) -> None:
        # A replay runs no Python whatever was captured, so the harness could not tell afterwards.
        layers, examples = LayerCounter(target.module), partial(run_examples, target)
        eager_layer_runs = layers.count(examples)
        self.compile_blocks(target, blocks)
        examples()
        if 0 < eager_layer_runs <= layers.count(examples):
            raise BenchError(f"{target.name} was not compiled: every layer of it ran eagerly")

    def _prepare(self, target: Target) -> None:
        if self.options.fuse_qkv:
            target.notes["fused_qkv_layers"] = fuse_qkv(target)
        if self.options.channels_last:
            target.notes["channels_last_weights"] = to_channels_last(target.module)
