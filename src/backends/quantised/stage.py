"""Put the linear layers of a model's blocks in 8 bits."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from ... import ALL_CHANGES, Backend, Target, Unsupported
from ...kernels.linear_8bit import ALIGNMENT, FP8, FP8_CAPABILITY
from ...toolkit.blocks import block_linears
from ...toolkit.hooks import hooks_of
from ...toolkit.models import forward_hooks, is_merged_adapter, is_replaced
from ..options import QuantisedOptions
from .feed_forward import fuse_feed_forwards
from .layer import QuantisedLinear


class QuantisedLinears(Backend):
    needs_example = False
    options: QuantisedOptions

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        layers = block_linears(targets, self.options.skip, ALIGNMENT)
        for target in targets:
            for path in layers[target.name]:
                if obstacle := self._obstacle(target, target.module.get_submodule(path)):
                    raise Unsupported(f"{target.name}.{path} cannot go to 8 bits: {obstacle}")

    def compile_pipeline(self, pipeline: Any, targets: Sequence[Target]) -> None:
        self._layers = block_linears(targets, self.options.skip, ALIGNMENT)
        super().compile_pipeline(pipeline, targets)

    def compile(self, target: Target) -> Callable[..., Any]:
        model, dtype = target.module, FP8 if self.options.fp8 else torch.int8
        paths = self._layers[target.name]
        on_hopper = bool(paths) and _is_on_hopper(target, paths[0], dtype)
        for path in paths:  # one at a time, so that each weight is freed before the next
            parent, _, name = path.rpartition(".")
            layer: Any = model.get_submodule(path)
            setattr(model.get_submodule(parent), name, QuantisedLinear(layer, dtype, on_hopper))
            if is_merged_adapter(model.get_submodule(parent)):
                vars(model.get_submodule(parent))["unmerge"] = _refuse_to_unfuse
        fuse_feed_forwards(model)
        if paths:
            target.notes["quantised_layers"] = len(paths)
            vars(model)["save_pretrained"] = _refuse_to_save
        target.follows |= ALL_CHANGES - {"autocast", "gradients"}
        return target.forward

    def _obstacle(self, target: Target, layer: Any) -> str | None:
        hooks = hooks_of(target.module)
        if (
            is_replaced(layer, "forward")
            or any(forward_hooks(layer))
            or "group_offloading" in hooks
        ):
            return "it has hooks, as under layerwise casting, or any offloading but a whole model's"
        weight = layer.weight
        if type(weight) is not nn.Parameter or weight.element_size() not in (2, 4):
            return f"its weight is a {type(weight).__name__} of {weight.dtype}"
        if self.options.fp8 and target.device.type == "cuda":
            if torch.cuda.get_device_capability(target.device) < FP8_CAPABILITY:
                return f"{torch.cuda.get_device_name(target.device)} has no fp8; use int8-linear"
            if weight.dtype == torch.float32:
                return "fp8 needs a model in bfloat16 or float16"
        return None


def _is_on_hopper(target: Target, path: str, operands: torch.dtype) -> bool:
    """Whether our matmul works for such a layer. If it does not on a GPU, a note says why."""
    if target.device.type != "cuda":
        return False
    from ...kernels.linear import matmul_obstacle  # a CPU may have no Triton

    dtype = target.module.get_parameter(f"{path}.weight").dtype
    if obstacle := matmul_obstacle(target.device, operands, dtype):
        target.notes["matmul"] = f"not used, since it {obstacle}"
    return not obstacle


def _refuse_to_unfuse() -> NoReturn:
    """peft would mark the LoRA as unfused before it found the weight gone, and apply it twice."""
    raise Unsupported("a LoRA cannot be unfused from a weight in 8 bits; load the model again")


def _refuse_to_save(*_: Any, **__: Any) -> NoReturn:
    raise Unsupported("a model in 8 bits could not be loaded again; save it before optimize")
