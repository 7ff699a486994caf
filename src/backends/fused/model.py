"""A model whose blocks are replaced. Its own code still runs around them."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map

from ... import Target, Unsupported
from ...kernels.launching import compile_kernels_of
from ...toolkit.blocks import matches
from ...toolkit.cuda_graphs import CudaGraphed
from ...toolkit.fused import Family, Kernels
from ...toolkit.fused.family import OPERANDS
from ...toolkit.fused.stream import DeferredResidual
from ...toolkit.hooks import install_under_hooks
from ...toolkit.models import (
    Snapshot,
    autocast_dtype,
    forward_hooks,
    is_replaced,
    is_within,
    tensors_in,
)
from ...toolkit.quantised import QuantisedWeight, refuse_in_advance
from ..kernel_notes import note_unused
from ..options import FusedOptions
from .arguments import Arguments, refusal
from .block_graphs import BlockGraphs
from .obstacles import (
    attention_backend_of,
    eight_bit_obstacle,
    hook_obstacle,
    shared_weight,
    weight_obstacle,
)
from .reference import ReferenceModel

Function = Callable[..., Any]


class _Call(NamedTuple):
    """How the blocks run in one call of their model."""

    model: "FusedModel"
    graphs: BlockGraphs | None = None
    residual: DeferredResidual | None = None

    def run(self, forward: Function, *args: Any, **kwargs: Any) -> Any:
        token = _call.set(self)
        try:
            return forward(*args, **kwargs)
        finally:
            _call.reset(token)


_call: ContextVar[_Call | None] = ContextVar("call of a fused model", default=None)


class FusedModel:
    def __init__(self, target: Target, family: Family, options: FusedOptions) -> None:
        """Raises `Unsupported` for a model that it cannot fuse."""
        self._name, self._model, self._device = target.name, target.module, target.device
        self._family, self._options, self._is_decoder = family, options, family.method != "forward"
        self._precision = "model" if self._is_decoder else options.precision
        self._reference, model = ReferenceModel(self._model), Snapshot(self._model)
        self._blocks = self._blocks_among(model.layers)
        self._layers = {k: layer for k, layer in model.layers.items() if is_within(k, self._blocks)}
        self._check(model)
        self._forwards: dict[nn.Module, Function] = {}
        self._prepared: set[type] = set()

    @property
    def linear_layers(self) -> dict[str, nn.Linear]:
        return {path: each for path, each in self._layers.items() if isinstance(each, nn.Linear)}

    def _check(self, model: Snapshot | None) -> None:
        """Before anything is changed. A snapshot is not kept, since it would hold every weight."""
        obstacle = self._family.obstacle(self._model) or hook_obstacle(self._model, self._blocks)
        if obstacle:
            raise refusal(self._name, obstacle)
        if model:
            self._require_stock_blocks(model, "is not as diffusers builds it")
        self._attention_backend = attention_backend_of(self._name, self._layers)
        obstacle = weight_obstacle(self._layers)
        if not obstacle and (operands := OPERANDS[self._precision]):
            skipped = self._skipped()
            layers = {k: layer for k, layer in self.linear_layers.items() if layer not in skipped}
            obstacle = eight_bit_obstacle(layers, self._device, operands)
        weights = [each.weight for each in self.linear_layers.values()]
        is_in_8_bits = self._precision != "model" or QuantisedWeight in map(type, weights)
        if is_in_8_bits and self._device.type == "cuda" and weights[0].dtype == torch.float32:
            obstacle = obstacle or "8 bits in a float32 model; use bfloat16 or float16"
        if obstacle:
            raise refusal(self._name, obstacle)

    def fuse(self, target: Target) -> Function:
        # An earlier stage may have changed it. A denoiser is compared again once it is fused.
        self._check(Snapshot(self._model) if target.is_cached or self._is_decoder else None)
        layers = self._layers.values()
        self._dtype = next(m for m in layers if isinstance(m, nn.Linear | nn.Conv2d)).weight.dtype
        backend = self._attention_backend
        self._kernels = Kernels(self._precision, self._dtype, self._skipped(), backend)
        for path, block in self._blocks.items():
            self._forwards[block] = self._replacement(path, block)
            install_under_hooks(block, self._forwards[block])
        if self._precision != "model":
            refuse_in_advance(self._model)
        target.follows |= {"weights", "training"}  # dropout is never applied
        if self._is_decoder:
            target.follows |= {"storage", "autocast"}  # torch's convolutions read the live weights
            return target.forward
        return self._denoiser(target)

    def _denoiser(self, target: Target) -> Function:
        can_capture = self._device.type == "cuda" and self._kernels.can_be_captured
        graphs = can_capture and self._family.cuda_graphs and self._options.cuda_graphs
        note_unused(target, self._kernels.obstacles(self._device))
        target.notes["cuda_graphs"] = graphs
        own_forward, has_hooks = target.forward, is_replaced(self._model, "forward")
        is_plain = type(self._model) in self._family.plain_models
        in_one_step = functools.partial(self._in_one_step, own_forward, is_plain)
        block_graphs = BlockGraphs(target) if graphs else None
        by_block = functools.partial(_Call(self, block_graphs).run, own_forward)
        whole = CudaGraphed(target, in_one_step) if graphs and is_plain else None
        # `forward` turns autocast off, and `_notice_changes` refuses what the blocks would miss.
        target.follows |= {"autocast", "settings", "layers", "hooks"}
        target.on_change.append(self._notice_changes)
        self._lock = target.lock
        self._as_fused = Snapshot(self._model)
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
            self._kernels.follow_new_weights()
            is_stock = self._is_stock and not has_hooks
            run: Function = in_one_step if is_stock and not graphs else by_block
            if is_stock and whole and all(tensor.is_cuda for tensor in inputs):
                run = whole
            with torch.autocast(self._device.type, enabled=False):
                return run(*args, **kwargs)

        return forward

    def _in_one_step(self, forward: Function, is_plain: bool, *args: Any, **kwargs: Any) -> Any:
        """With only the library's code between them, blocks can share work."""
        given = inspect.signature(forward).bind(*args, **kwargs).arguments
        is_controlled = any(given[n] is not None for n in given if n.endswith("block_samples"))
        can_defer = is_plain and self._family.defers_sums and not is_controlled
        residual = DeferredResidual() if can_defer else None
        with self._kernels.step():
            output = _Call(self, residual=residual).run(forward, *args, **kwargs)
        if residual:
            residual.require_none_left()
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
            if (call := _call.get()) is None or call.model is not self:
                call = self._call_from_outside(inputs)
            with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
                self._prepare(type(block), fused, inputs)
                if call.graphs:
                    return call.graphs.run(fused, inputs)
                with call.residual.around_block(is_followed) if call.residual else nullcontext():
                    return fused(**inputs)

        return forward

    def _prepare(self, kind: type, fused: Function, inputs: dict[str, Any]) -> None:
        """Compiles a kind of block's kernels side by side, on a copy of any list with its state."""
        if self._device.type == "cuda" and kind not in self._prepared:
            compile_kernels_of(lambda: fused(**tree_map(lambda leaf: leaf, inputs)))
            self._prepared.add(kind)

    def _call_from_outside(self, inputs: dict[str, Any]) -> _Call:
        """As from a ControlNet that shares a block. No guard stands around such a call."""
        if self._is_decoder:  # its block has a guard of its own
            return _Call(self)
        with self._lock():
            self._notice_changes()
            self._kernels.follow_new_weights()
            for change in self._as_fused.changes_to(self._as_fused.retaken()):
                if change.kind == "storage" and is_within(change.tensor, self._blocks):
                    raise refusal(self._name, "weights that were moved, cast or replaced")
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(inputs)):
            raise refusal(self._name, "gradients")
        return _Call(self)

    def _notice_changes(self) -> None:
        now = self._as_fused.retaken()
        self._require_stock_blocks(now, "has changed since it was compiled")
        layers = {k: layer for k, layer in now.layers.items() if is_within(k, self._blocks)}
        if (backend := attention_backend_of(self._name, layers)) != self._attention_backend:
            name = getattr(backend, "value", "native")
            raise refusal(self._name, f"a change to the attention backend {name} after optimize")
        # A graph of the whole model would skip any hook, and whatever else was added to it.
        self._is_stock = self._reference.is_stock_around(now, self._blocks) and all(
            vars(block).get("forward") is forward and not any(forward_hooks(block))
            for block, forward in self._forwards.items()
        )

    def _require_stock_blocks(self, model: Snapshot, verdict: str) -> None:
        if not self._blocks:
            raise refusal(self._name, "a model with no block")
        has_others = self._blocks_among(model.layers) != self._blocks
        if modification := (
            shared_weight(self._model, self._blocks)
            or ("it has other blocks" if has_others else None)
            or self._reference.find_modification(model, self._blocks)
        ):
            raise Unsupported(
                f"{self._name} {verdict}, and the fused backends would not follow: "
                f"{modification}. Undo that, or load the model again"
            )

    def _blocks_among(self, layers: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
        """Subclasses too, so that they are refused rather than left eager."""
        kinds = tuple(self._family.blocks)
        return {path: layer for path, layer in layers.items() if path and isinstance(layer, kinds)}

    def _skipped(self) -> set[nn.Module]:
        patterns = [*self._family.sensitive, *self._options.skip]
        layers = self.linear_layers.items()
        return {layer for path, layer in layers if any(matches(path, each) for each in patterns)}
