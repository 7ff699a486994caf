"""Put the linear layers of a model's blocks in 8 bits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import ALL_CHANGES, Backend, Target, Unsupported
from ...kernels.linear_8bit import ALIGNMENT, FP8
from ...toolkit.blocks import block_linears
from ...toolkit.hooks import hooks_of
from ...toolkit.models import forward_hooks, is_merged_adapter, is_replaced
from ...toolkit.quantised import quantise_, quantising_obstacle, refuse_in_advance
from ...toolkit.quantised.checkpoints import compute_dtype
from ..kernel_notes import note_unused
from ..options import QuantisedOptions
from .feed_forward import fuse_feed_forwards


class QuantisedLinears(Backend):
    needs_example = False
    options: QuantisedOptions

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        layers = self._layers_of(targets)
        for target in targets:
            for path in layers[target.name]:
                if obstacle := self._obstacle(target, path):
                    raise Unsupported(f"{target.name}.{path} cannot go to 8 bits: {obstacle}")

    def compile_pipeline(self, pipeline: Any, targets: Sequence[Target]) -> None:
        self._layers = self._layers_of(targets)
        super().compile_pipeline(pipeline, targets)

    def compile(self, target: Target) -> Callable[..., Any]:
        model, paths = target.module, self._layers[target.name]
        if paths:
            on_hopper = _is_on_hopper(target, paths[0], self._dtype)
            for path in paths:
                layer = model.get_submodule(path)
                quantise_(layer, self._dtype, target.device, on_hopper=on_hopper)
            fuse_feed_forwards(model)
            refuse_in_advance(model)
            target.notes["quantised_layers"] = len(paths)
        target.follows |= ALL_CHANGES - {"autocast", "gradients"}
        return target.forward

    def _layers_of(self, targets: Sequence[Target]) -> dict[str, list[str]]:
        return block_linears(targets, self.options.skip, ALIGNMENT, takes_quantised=True)

    @property
    def _dtype(self) -> torch.dtype:
        return FP8 if self.options.fp8 else torch.int8

    def _obstacle(self, target: Target, path: str) -> str | None:
        layer, parent = map(target.module.get_submodule, (path, path.rpartition(".")[0]))
        is_hooked = is_replaced(layer, "forward") or any(forward_hooks(layer))
        if is_hooked or "group_offloading" in hooks_of(target.module):
            return "it has hooks, as under layerwise casting, or any offloading but a whole model's"
        if any(getattr(parent, "use_dora", {}).values()) and not is_merged_adapter(parent):
            return "its DoRA reads the weight in every call; fuse it first"
        return quantising_obstacle(layer, self._dtype, target.device)


def _is_on_hopper(target: Target, path: str, operands: torch.dtype) -> bool | None:
    """Whether our matmul works for such a layer. If it does not on a GPU, a note says why."""
    if target.device.type != "cuda":
        return None if torch.cuda.is_available() else False  # it may be moved there
    from ...kernels.linear import matmul_obstacle  # a CPU may have no Triton

    dtype = compute_dtype(target.module.get_submodule(path))
    obstacle = matmul_obstacle(target.device, operands, dtype, False)
    note_unused(target, {"matmul": obstacle})
    return not obstacle
