"""A model whose blocks are replaced. Its own code still runs around them."""

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from ... import Target, Unsupported
from ...kernels.launching import compile_kernels_of
from ...toolkit.blocks import matches
from ...toolkit.cuda_graphs import CudaGraphed
from ...toolkit.fused import Family, Kernels
from ...toolkit.fused.stream import Handover
from ...toolkit.hooks import install_under_hooks
from ...toolkit.models import autocast_dtype, forward_hooks, is_replaced, tensors_in
from ..options import FusedOptions
from .block_graphs import BlockGraphs
from .guards import Arguments, refusal, seal_weights
from .obstacles import eight_bit_obstacle, hook_obstacle, shared_weight, weight_obstacle
from .stock import Stock, layers_in

Function = Callable[..., Any]


class FusedModel:
    def __init__(self, target: Target, family: Family, options: FusedOptions) -> None:
        self._name, self._model, self._device = target.name, target.module, target.device
        self._family, self._options, self._is_decoder = family, options, family.method != "forward"
        self._precision = "model" if self._is_decoder else options.precision
        self._stock, self._blocks = Stock.for_model(target.module), self._find_blocks()
        self._forwards: dict[nn.Module, Function] = {}
        self._prepared: set[type] = set()
        self._block_graphs: BlockGraphs | None = None
        self._handover: Handover | None = None
        self._is_running = self._is_unchanged = self._is_in_one_graph = False

    @property
    def linear_layers(self) -> dict[str, nn.Linear]:
        return {path: each for path, each in self._layers().items() if isinstance(each, nn.Linear)}

    def check(self) -> None:
        """Before anything is changed."""
        obstacle = self._family.obstacle(self._model) or self._departure()
        obstacle = obstacle or hook_obstacle(self._model, self._blocks)
        obstacle = obstacle or weight_obstacle(self._layers())
        if not obstacle and self._precision != "model":
            skipped = self._skipped()
            layers = {
                path: each for path, each in self.linear_layers.items() if each not in skipped
            }
            obstacle = eight_bit_obstacle(layers, self._device, self._precision)
        if obstacle:
            raise refusal(self._name, obstacle)

    def fuse(self, target: Target) -> Function:
        layers = (
            each for each in self._layers().values() if isinstance(each, nn.Linear | nn.Conv2d)
        )
        self._dtype = next(layers).weight.dtype
        self._kernels = Kernels(self._precision, self._dtype, self._skipped())
        for path, block in self._blocks.items():
            self._forwards[block] = self._replacement(path, block)
            install_under_hooks(block, self._forwards[block])
        target.follows |= {"training"}  # dropout is never applied
        if self._precision == "model":
            target.follows |= {"weights"}
        else:
            seal_weights(self._name, self._model)
        if self._is_decoder:
            target.follows |= {"storage", "autocast"}  # torch's convolutions read the live weights
            return target.forward
        return self._denoiser(target)

    def _denoiser(self, target: Target) -> Function:
        graphs = self._family.cuda_graphs and self._options.cuda_graphs
        graphs = graphs and self._device.type == "cuda"
        target.notes.update(self._kernels.unused(self._device), cuda_graphs=graphs)
        own_forward, has_hooks = target.forward, is_replaced(self._model, "forward")
        is_plain = type(self._model) in self._family.plain_models
        in_one_step = functools.partial(self._in_one_step, own_forward, is_plain)
        whole = CudaGraphed(target, in_one_step) if graphs and is_plain else None
        self._block_graphs = BlockGraphs(target) if graphs else None
        self._addresses = self._read_addresses()
        # `forward` turns autocast off, and `_notice_changes` refuses what the blocks would miss.
        target.follows |= {"autocast", "settings", "layers", "hooks"}
        target.on_change.append(self._notice_changes)
        self._notice_changes()

        @functools.wraps(own_forward, updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            if (narrowed := autocast_dtype(self._device.type)) not in (None, self._dtype):
                raise refusal(self._name, f"autocast to {narrowed} with weights in {self._dtype}")
            inputs = tensors_in((args, kwargs))
            if narrowed and inputs[0].dtype != self._dtype:
                raise refusal(
                    self._name, f"inputs in {inputs[0].dtype} to weights in {self._dtype}"
                )
            is_stock = self._is_unchanged and not has_hooks
            run: Function = in_one_step if is_stock and not graphs else own_forward
            if is_stock and whole and all(tensor.is_cuda for tensor in inputs):
                run = whole
            self._is_running, self._is_in_one_graph = True, run is whole
            try:
                with torch.autocast(self._device.type, enabled=False):
                    return run(*args, **kwargs)
            finally:
                self._is_running = self._is_in_one_graph = False

        return forward

    def _in_one_step(self, forward: Function, is_plain: bool, *args: Any, **kwargs: Any) -> Any:
        """With only the library's code between them, blocks can share work."""
        given = inspect.signature(forward).bind(*args, **kwargs).arguments
        is_controlled = any(given[n] is not None for n in given if n.endswith("block_samples"))
        can_defer = is_plain and self._family.defers_sums and not is_controlled
        handover = self._handover = Handover() if can_defer else None
        try:
            with self._kernels.step():
                output = forward(*args, **kwargs)
        finally:
            self._handover = None
        if handover:
            handover.require_none_left()
        return output

    def _replacement(self, path: str, block: nn.Module) -> Function:
        fused = self._family.blocks[type(block)](block, self._kernels)
        own_forward = type(block).forward.__get__(block)
        parent, _, index = path.rpartition(".")
        is_followed = index.isdigit() and f"{parent}.{int(index) + 1}" in self._blocks
        arguments = Arguments(f"{self._name}.{path}", own_forward, inspect.signature(fused))

        @functools.wraps(own_forward, updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            inputs = arguments.select(args, kwargs)
            if any(tensor.dtype == torch.float64 for tensor in tensors_in(args[:1])):
                raise refusal(self._name, "float64")
            if not (self._is_running or self._is_decoder):
                self._check_call_from_outside(inputs)
            with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
                self._prepare(type(block), fused, inputs)
                if self._block_graphs and self._is_running and not self._is_in_one_graph:
                    return self._block_graphs.run(fused, inputs)
                with self._handover.around_block(is_followed) if self._handover else nullcontext():
                    return fused(**inputs)

        return forward

    def _prepare(self, kind: type, fused: Function, inputs: dict[str, Any]) -> None:
        """Compiles a kind of block's kernels side by side, on a copy of any list with its state."""
        if self._device.type == "cuda" and kind not in self._prepared:
            compile_kernels_of(lambda: fused(**tree_map(lambda leaf: leaf, inputs)))
            self._prepared.add(kind)

    def _check_call_from_outside(self, inputs: dict[str, Any]) -> None:
        """As from a ControlNet that shares a block. No guard stands around such a call."""
        self._notice_changes()
        if self._read_addresses() != self._addresses:
            raise refusal(self._name, "weights that were moved, cast or replaced after optimize")
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(inputs)):
            raise refusal(self._name, "gradients")

    def _read_addresses(self) -> list[int]:
        layers = self._layers().values()
        return [each.data_ptr() for layer in layers for each in layer.parameters(recurse=False)]

    def _notice_changes(self) -> None:
        if departure := self._departure():
            raise Unsupported(
                f"{self._name} has changed since it was compiled, and the fused backends do not "
                f"implement {departure}. Undo that, or load the model again"
            )
        # A graph of the whole model would skip any hook, and whatever else was added to it.
        outside = {
            path: layer
            for path, layer in layers_in(self._model)
            if not any(f"{path}.".startswith(f"{block}.") for block in self._blocks)
        }
        is_bare = all(vars(b).get("forward") is f for b, f in self._forwards.items())
        is_bare = is_bare and not any(any(forward_hooks(block)) for block in self._forwards)
        self._is_unchanged = (
            is_bare and not self._stock.departure(outside) and self._stock.is_model_code_stock()
        )

    def _departure(self) -> str | None:
        if not self._blocks or self._find_blocks() != self._blocks:
            return (
                "a model with other blocks than it had" if self._blocks else "a model with no block"
            )
        return shared_weight(self._model, self._blocks) or self._stock.departure_of_blocks(
            self._blocks
        )

    def _find_blocks(self) -> dict[str, nn.Module]:
        """Subclasses too, so that they are refused rather than left eager."""
        kinds = tuple(self._family.blocks)
        return {path: layer for path, layer in layers_in(self._model) if isinstance(layer, kinds)}

    def _layers(self) -> dict[str, nn.Module]:
        return {
            path: layer
            for prefix, block in self._blocks.items()
            for path, layer in layers_in(block, f"{prefix}.")
        }

    def _skipped(self) -> set[nn.Module]:
        patterns = [*self._family.sensitive, *self._options.skip]
        layers = self.linear_layers.items()
        return {layer for path, layer in layers if any(matches(path, each) for each in patterns)}
