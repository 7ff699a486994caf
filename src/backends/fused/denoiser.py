"""A fused denoiser: its precision, its CUDA graphs, and how it follows LoRAs and moves."""

import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ... import Target, Unsupported
from ...kernels.launching import made_current
from ...toolkit.block_graphs import BlockGraphs
from ...toolkit.blocks import matches
from ...toolkit.cuda_graphs import CudaGraphed, can_capture
from ...toolkit.fused import Kernels
from ...toolkit.fused.attention import AttentionChoice
from ...toolkit.fused.dense import matrix_of
from ...toolkit.fused.family import OPERANDS
from ...toolkit.fused.loras import beside_their_weights, scaled
from ...toolkit.fused.stream import DeferredResidual
from ...toolkit.models import (
    Snapshot,
    accelerate_hooks,
    autocast_dtype,
    forward_hooks,
    is_adapter,
    is_group_offloaded,
    is_merged_adapter,
    is_within,
    tensors_in,
    without_adapter,
)
from ...toolkit.quantised import refuse_in_advance
from ...toolkit.quantised.checkpoints import dequantise_
from ..kernel_notes import note_unused
from .arguments import refusal, without_lora_scale
from .binding import Binding, Call
from .chain import ChainRunner, PaddedGraphs, chains_of
from .model import Function, FusedModel
from .obstacles import (
    attention_backend_of,
    eight_bit_obstacle,
    hook_obstacle,
    lora_obstacle,
    parallel_config_of,
    weight_obstacle,
)
from .placement import Placement, Room
from .streaming import Streaming


class FusedDenoiser(FusedModel):
    _binding: Binding | None = None
    _placement: Placement | None = None
    _seen_from_outside: Snapshot | None = None

    def fuse(self, target: Target, room: Room | None) -> Function:
        # An earlier stage may have changed it. It is compared again once it is fused.
        self._check(self._snapshot() if target.is_cached or room else None)
        self._target = replace(target, calls=[], follows=set(), on_change=[])
        self._attention = AttentionChoice.of_this_thread(self._attention_backend)
        vars(self._model)["_apply"] = self._apply
        with made_current(self._device):
            binding = self._new_binding()  # which quantises the layers that the blocks take
            matrices = binding.kernels.matrices
            self._linears = set(chain(*matrices))
            self._install(binding.blocks)
            if self._options.precision != "model":
                refuse_in_advance(self._model)
                for layer in self._model.modules():
                    dequantise_(layer, self._device)  # the rest of a quantised checkpoint
            if room:
                del binding
                self._place_weights(room, matrices)
                binding = self._new_binding()
        # Dropout is never applied, `forward` turns autocast off, and `_notice_changes` refuses
        # what the blocks would miss.
        target.follows |= {"weights", "storage", "training", "autocast"}
        target.follows |= {"settings", "layers", "hooks"}
        target.on_change += [self._release, self._notice_changes]
        self._as_noticed = self._snapshot()
        self._notice_changes()
        binding = self._with_graphs(binding)
        self._binding = binding if self._place == self._device else None
        return self._around(target.forward)

    def _around(self, own_forward: Function) -> Function:
        has_hooks = own_forward != type(self._model).forward.__get__(self._model)

        @functools.wraps(own_forward, updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            scale, kwargs = without_lora_scale(self._name, args, kwargs)
            inputs, binding = tensors_in((args, kwargs)), self._bound()
            self._require_own_dtype(binding.kernels.dtype, inputs[0].dtype)
            run: Function = functools.partial(Call(binding, binding.block_graphs).run, own_forward)
            if self._is_stock and not has_hooks:
                graphs = binding.padded_graphs or binding.block_graphs
                run = functools.partial(self._in_one_step, graphs)
                if binding.whole_graph and can_capture((args, kwargs)):
                    run = binding.whole_graph
            with (
                made_current(self._device),
                torch.autocast(self._device.type, enabled=False),
                binding.around_call(scale),
                scaled(self._other_adapters, scale),
            ):
                return run(*args, **kwargs)

        return forward

    def _in_one_step(self, graphs: BlockGraphs | None, /, *args: Any, **kwargs: Any) -> Any:
        """With only the library's code between them, blocks can share work."""
        forward, binding, family = self._target.forward, self._bound(), self._family
        given = inspect.signature(forward).bind(*args, **kwargs).arguments
        if callable(family.cuda_graphs) and not family.cuda_graphs(given):
            graphs = None
        is_straight = all(given.get(name) is None for name in family.detours)
        can_defer = is_straight and self._is_plain and family.defers_sums and not graphs
        residual = DeferredResidual() if can_defer else None
        call = Call(binding, graphs, residual, ChainRunner(graphs) if is_straight else None)
        with nullcontext() if graphs else binding.kernels.step():
            output = call.run(forward, *args, **kwargs)
        if residual:
            residual.require_none_left()
        return output

    def _run_block(self, block: nn.Module, inputs: dict[str, Any]) -> Any:
        if not (call := Call.of(block)):
            return self._run_from_outside(block, inputs)
        kernels, fused = call.binding.kernels, call.binding.blocks[block]

        def rehearse() -> None:
            """With the first LoRA come the kernels for any other, and for none."""
            given = call.resized(block, inputs)
            for has_loras in {False, kernels.has_loras}:
                with kernels.pretending(has_loras):
                    self._rehearse(fused, given)

        names = frozenset(name for name, each in inputs.items() if each is not None)
        self._prepare((type(block), names, kernels.dtype, kernels.has_loras), rehearse)
        return call.run_block(block, inputs, block in self._followed)

    def _run_from_outside(self, block: nn.Module, inputs: dict[str, Any]) -> Any:
        """As from a ControlNet that shares a block. No guard stands around such a call."""
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(inputs)):
            raise refusal(self._name, "gradients")
        with self._target.lock():
            before = self._seen_from_outside
            self._seen_from_outside = before.retaken() if before else Snapshot(self._model)
            if self._seen_from_outside is not before:
                self._release()
            self._notice_changes()
            binding = self._bound()
            with binding.around_call(lora_scale=1.0):  # the caller has scaled the LoRAs themselves
                return Call(binding).run(self._run_block, block, inputs)

    def _bound(self) -> Binding:
        if self._binding is None:
            if obstacle := self._weight_obstacle():
                raise refusal(self._name, obstacle)
            if self._place != self._device:
                raise Unsupported(
                    f"{self._name} is on {self._place}, and was fused for {self._device}; move it "
                    "there, or call the pipeline's enable_model_cpu_offload()"
                )
            known = set(self._target.warnings)
            with made_current(self._device):
                self._binding = self._with_graphs(self._new_binding())
            for warning in set(self._target.warnings) - known:
                warnings.warn(warning, stacklevel=1)
        return self._binding

    def _new_binding(self) -> Binding:
        streaming = Streaming(self._placement) if self._placement else None
        kernels = Kernels(
            self._options.precision,
            self._dtype,
            self._device,
            skipped=self._skipped,
            attention=self._attention._replace(parallel_config=parallel_config_of(self._layers)),
            matrix_of=streaming.matrix_of if streaming else matrix_of,
            has_weights_there=self._place == self._device,
        )
        blocks = self._built(kernels)
        if self._placement and self._placement.streamed:
            return Binding(kernels, blocks, streaming, {})
        return Binding(kernels, blocks, None, chains_of(self._model, blocks, self._family))

    def _with_graphs(self, binding: Binding) -> Binding:
        """A model that is offloaded as a whole would have to capture them for each generation."""
        target = replace(self._target, on_change=[])
        is_wanted = bool(self._family.cuda_graphs) and self._options.cuda_graphs
        is_possible = self._device.type == "cuda" and binding.kernels.can_be_captured
        if callable(self._family.cuda_graphs):  # such a model's arguments need `padded`
            is_possible = is_possible and binding.kernels.takes_masks
        graphs = is_wanted and is_possible and not accelerate_hooks(self._model)
        note_unused(target, binding.kernels.obstacles())
        target.notes["cuda_graphs"] = graphs
        is_whole = graphs and self._is_plain and self._family.cuda_graphs is True
        is_whole = is_whole and not binding.streaming
        pad, handed_on = self._family.padded, self._family.chains.get(type(self._model), ())
        if graphs and pad and binding.kernels.takes_masks:
            binding = binding._replace(padded_graphs=PaddedGraphs(pad, handed_on))
        whole = functools.partial(self._in_one_step, None)
        return binding._replace(
            block_graphs=BlockGraphs() if graphs else None,
            whole_graph=CudaGraphed(target, whole) if is_whole else None,
        )

    def _release(self) -> None:
        if self._binding and self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()  # another may own its memory
        self._binding = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """For `to` and its like. What `offload` has placed stays there, and what moves is freed."""

        def converted(tensor: Tensor) -> Tensor:
            new = self._placement.converted(tensor, fn) if self._placement else fn(tensor)
            if new is not tensor:
                self._release()
            return new

        with self._target.lock():
            model: nn.Module = type(self._model)._apply(self._model, converted, recurse)
        return model

    def _place_weights(self, room: Room, matrices: Sequence[Sequence[nn.Module]]) -> None:
        model, device = self._model, self._device
        blocks = {
            block: [each for each in block.modules() if each in self._linears]
            for block in self._blocks.values()
        }
        budget = room.resident_bytes(self._options.offload, model, blocks, device)
        self._placement = Placement(blocks, budget, device)
        for linears in matrices:
            self._placement.matrix_of(linears)
        self._target.notes["streamed_blocks"] = len(self._placement.streamed)
        for name in filter(functools.partial(hasattr, model), ("fuse_lora", "unfuse_lora")):
            vars(model)[name] = functools.partial(beside_their_weights, model, getattr(model, name))
        if not accelerate_hooks(model):
            model.to(device)

    def _notice_changes(self) -> None:
        now = self._as_noticed = self._as_noticed.retaken()
        self._require_stock_blocks(now, "has changed since it was compiled")
        if obstacle := hook_obstacle(self._model, {}):
            raise refusal(self._name, obstacle)
        for path, adapter in now.adapters.items():
            is_left_out = without_adapter(adapter) not in self._linears
            if is_within(path, self._blocks) and is_left_out and not is_merged_adapter(adapter):
                raise refusal(self._name, f"a LoRA on this layer (at {path})")
        layers = {k: layer for k, layer in now.layers.items() if is_within(k, self._blocks)}
        if (backend := attention_backend_of(self._name, layers)) != self._attention_backend:
            name = getattr(backend, "value", "native")
            raise refusal(self._name, f"a change to the attention backend {name} after optimize")
        self._other_adapters = [*filter(is_adapter, now.layers.values())]
        # A graph of the whole model would skip any hook, and whatever else was added to it.
        self._is_stock = self._reference.is_stock_around(now, self._blocks) and all(
            vars(block).get("forward") is forward and not any(forward_hooks(block))
            for block, forward in self._forwards.items()
        )

    def _snapshot(self) -> Snapshot:
        return Snapshot(self._model, hide_adapters_in=self._blocks)

    def _check(self, model: Snapshot | None) -> None:
        if self._options.is_offloaded and is_group_offloaded(self._model):
            return  # `fuse` checks it, once those hooks are gone
        super()._check(model)
        self._attention_backend = attention_backend_of(self._name, self._layers)

    def _require_stock_blocks(self, model: Snapshot, verdict: str) -> None:
        adapters = {k: each for k, each in model.adapters.items() if is_within(k, self._blocks)}
        if obstacle := lora_obstacle(adapters):
            raise refusal(self._name, obstacle)
        super()._require_stock_blocks(model, verdict)

    def _require_own_dtype(self, own: torch.dtype, given: torch.dtype) -> None:
        if (narrowed := autocast_dtype(self._device.type)) not in (None, own):
            raise refusal(self._name, f"autocast to {narrowed} with weights in {own}")
        if narrowed and given != own:
            raise refusal(self._name, f"inputs in {given} to weights in {own}")

    def _weight_obstacle(self) -> str | None:
        operands = OPERANDS[self._options.precision]
        obstacle = weight_obstacle(self._layers, self._placed, converts=operands is not None)
        layers = {k: each for k, each in self.linear_layers.items() if each not in self._skipped}
        return obstacle or eight_bit_obstacle(layers, self._device, operands)

    @property
    def _place(self) -> torch.device:
        """Where the weights are that `to` moves."""
        layers = chain(self._layers.values(), self._model.modules())
        moved = (each for each in layers if each not in self._placed)
        return next(weight.device for each in moved for weight in each.parameters(recurse=False))

    @property
    def _placed(self) -> Collection[nn.Module]:
        return self._linears if self._placement else ()

    @property
    def _is_plain(self) -> bool:
        return type(self._model) in self._family.plain_models

    @functools.cached_property
    def _followed(self) -> set[nn.Module]:
        """The blocks that have a next one in their list."""
        places = {block: path.rpartition(".") for path, block in self._blocks.items()}
        return {
            block
            for block, (parent, _, index) in places.items()
            if index.isdigit() and f"{parent}.{int(index) + 1}" in self._blocks
        }

    @functools.cached_property
    def _skipped(self) -> set[nn.Module]:
        patterns = [*self._family.sensitive, *self._options.skip]
        layers = self.linear_layers.items()
        return {layer for path, layer in layers if any(matches(path, each) for each in patterns)}
