"""What Inductor and AOTInductor share: preparing a model, choosing regions, CUDA graphs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn

from .. import Backend, Target, Unsupported
from .blocks import Block, repeated_blocks
from .cuda_graphs import CudaGraphed, require_capturable
from .options import CompilerOptions
from .settings import inductor_settings

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Compiler(Backend, ABC):
    must_compile = True

    def __init__(self, options: CompilerOptions) -> None:
        super().__init__(options)
        self.inductor_settings = inductor_settings(options.mode, options.config)
        implied = self.inductor_settings.pop("triton.cudagraphs", False)
        self._wants_cuda_graphs = implied if options.cuda_graphs is None else options.cuda_graphs

    @abstractmethod
    def compile_whole(self, target: Target, cuda_graphs: bool) -> Callable[..., Any]:
        """Return the compiled `target.forward`."""

    @abstractmethod
    def compile_blocks(self, target: Target, blocks: Sequence[Block]) -> None:
        """Replace the `forward` of each block."""

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        if self.options.cuda_graphs:
            for target in targets:
                require_capturable(target.name, target.calls)
        if self.options.fuse_qkv and not any(_can_fuse_qkv(target.module) for target in targets):
            raise Unsupported("fuse_qkv: none of the targets can fuse its QKV projections")

    def compile(self, target: Target) -> Callable[..., Any]:
        self._prepare(target)
        cuda_graphs = self._wants_cuda_graphs and target.device.type == "cuda"
        blocks = repeated_blocks(target) if self.options.regional else []
        target.notes["cuda_graphs"] = cuda_graphs
        target.notes["regions"] = f"{len(blocks)} blocks" if blocks else "whole"
        if not blocks:
            return self.compile_whole(target, cuda_graphs)
        self.compile_blocks(target, blocks)
        # One graph around all blocks: a graph for each would overwrite its neighbour's output.
        return CudaGraphed(target.name, target.forward) if cuda_graphs else target.forward

    def _prepare(self, target: Target) -> None:
        if self.options.fuse_qkv:
            target.notes["fused_qkv_layers"] = _fuse_qkv(target.module)
        if self.options.channels_last:
            target.notes["channels_last_weights"] = _to_channels_last(target.module)


def _can_fuse_qkv(module: nn.Module) -> bool:
    return hasattr(module, "fuse_qkv_projections")


def _fuse_qkv(module: Any) -> int:
    if _can_fuse_qkv(module):
        module.fuse_qkv_projections()
    return sum(bool(getattr(layer, "fused_projections", False)) for layer in module.modules())


def _to_channels_last(module: nn.Module) -> int:
    """Tensor by tensor, because `Module.to` fails on a model with both 2-D and 3-D convolutions."""
    tensors = [t for t in chain(module.parameters(), module.buffers()) if t.dim() in _CHANNELS_LAST]
    for tensor in tensors:
        tensor.data = tensor.data.to(memory_format=_CHANNELS_LAST[tensor.dim()])
    return len(tensors)
