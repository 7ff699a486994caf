"""A model whose blocks are replaced. Its own code still runs around them."""

import functools
import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from ... import Target, Unsupported
from ...kernels.causal_conv import HOPPER_OUTPUTS, conv_obstacle
from ...kernels.launching import compile_kernels_of, made_current
from ...toolkit.fused import Family, Kernels
from ...toolkit.hooks import install_under_hooks
from ...toolkit.models import Snapshot, is_within, tensors_in
from ...toolkit.quantised.checkpoints import compute_dtype
from ..kernel_notes import note_unused
from ..options import FusedOptions
from .arguments import Arguments, refusal
from .obstacles import hook_obstacle, shared_weight, weight_obstacle
from .placement import Room
from .reference import ReferenceModel

Function = Callable[..., Any]


class FusedModel:
    """As it is, it serves a decoder, whose blocks hand the live weights to torch's convolutions."""

    def __init__(self, target: Target, family: Family, options: FusedOptions) -> None:
        """Raises `Unsupported` for a model that it cannot fuse."""
        self._name, self._model, self._device = target.name, target.module, target.device
        self._family, self._options = family, options
        self._reference = ReferenceModel(self._model)
        layers = dict(self._model.named_modules(remove_duplicate=False))
        optional = {k: layers[k] for k in layers if isinstance(layers[k], (*family.optional,))}
        self._left_out = {k: why for k, v in optional.items() if (why := self._obstacle_of(k, v))}
        self._blocks = self._blocks_among(layers)
        model = self._snapshot()
        self._layers = {k: layer for k, layer in model.layers.items() if is_within(k, self._blocks)}
        self._check(model)
        self._forwards: dict[nn.Module, Function] = {}
        self._prepared: set[object] = set()
        self._checks: dict[str, Future[str | None]] = {}

    @property
    def linear_layers(self) -> dict[str, nn.Linear]:
        return {path: each for path, each in self._layers.items() if isinstance(each, nn.Linear)}

    def begin_checks(self, pool: Executor) -> None:
        """Of a video decoder's convolutions, which can compile while the denoiser's kernels do."""
        widths = {m.out_channels for m in self._layers.values() if isinstance(m, nn.Conv3d)}
        for outputs in sorted(widths.intersection(HOPPER_OUTPUTS)) if not self._checks else ():
            check = pool.submit(conv_obstacle, self._device, self._dtype, outputs)
            self._checks[f"convolution with {outputs} outputs"] = check

    def fuse(self, target: Target, room: Room | None) -> Function:
        """A denoiser gets a `room` if it is to place its weights."""
        self._check(self._snapshot())  # an earlier stage may have changed it
        self._fused = self._built(Kernels("model", self._dtype, self._device))
        self._install(self._fused)
        target.notes.update({path: f"not fused: {why}" for path, why in self._left_out.items()})
        note_unused(target, {name: each.result() for name, each in self._checks.items()})
        # Dropout is never applied.
        target.follows |= {"weights", "training", "storage", "autocast"}
        return target.forward

    def _run_block(self, block: nn.Module, inputs: dict[str, Any]) -> Any:
        fused = self._fused[block]
        self._prepare(type(block), lambda: self._rehearse(fused, inputs))
        return fused(**inputs)

    def _snapshot(self) -> Snapshot:
        return Snapshot(self._model)

    def _check(self, model: Snapshot | None) -> None:
        """Before anything is changed. A snapshot is not kept, since it would hold every weight."""
        obstacle = self._family.obstacle(self._model) or hook_obstacle(self._model, self._blocks)
        if obstacle := obstacle or self._weight_obstacle():
            raise refusal(self._name, obstacle)
        if model:
            self._require_stock_blocks(model, "is not as diffusers builds it")

    def _obstacle_of(self, path: str, block: nn.Module) -> str | None:
        """For an optional block."""
        return (
            self._reference.find_modification(Snapshot(self._model), [path])
            or hook_obstacle(self._model, {path: block})
            or weight_obstacle(dict(self._model.named_modules()))
            or self._family.optional[type(block)](block)
        )

    def _weight_obstacle(self) -> str | None:
        return weight_obstacle(self._layers)

    def _built(self, kernels: Kernels) -> dict[nn.Module, Function]:
        builders = self._family.blocks
        return {block: builders[type(block)](block, kernels) for block in self._blocks.values()}

    def _install(self, fused: Mapping[nn.Module, Function]) -> None:
        for path, block in self._blocks.items():
            self._forwards[block] = self._replacement(path, block, inspect.signature(fused[block]))
            install_under_hooks(block, self._forwards[block])

    def _replacement(self, path: str, block: nn.Module, fused: inspect.Signature) -> Function:
        own_forward = type(block).forward.__get__(block)
        arguments = Arguments(f"{self._name}.{path}", own_forward, fused)

        @functools.wraps(own_forward, updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            inputs = arguments.select(args, kwargs)
            if any(tensor.dtype == torch.float64 for tensor in tensors_in(args[:1])):
                raise refusal(self._name, "float64")
            with made_current(self._device):
                return self._run_block(block, inputs)

        return forward

    def _prepare(self, kind: object, rehearse: Callable[[], object]) -> None:
        """Compiles the kernels of a kind of block side by side."""
        if self._device.type == "cuda" and kind not in self._prepared:
            compile_kernels_of(rehearse)
            self._prepared.add(kind)

    @staticmethod
    def _rehearse(fused: Function, inputs: dict[str, Any]) -> None:
        fused(**tree_map(lambda leaf: leaf, inputs))  # on a copy of any list with its state

    @property
    def _dtype(self) -> torch.dtype:
        layers = self._layers.values()
        return compute_dtype(next(m for m in layers if isinstance(m, nn.Linear | nn.Conv2d)))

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
        found = {k: layer for k, layer in layers.items() if k and isinstance(layer, kinds)}
        return {path: block for path, block in found.items() if path not in self._left_out}
