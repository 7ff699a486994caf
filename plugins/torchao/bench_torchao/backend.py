"""Quantise the linear layers that see many tokens, then compile."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torchao.quantization import (
    Float8DynamicActivationFloat8WeightConfig,
    Int8DynamicActivationInt8WeightConfig,
    PerRow,
    quantize_,
)

from bench_backends import Backend, Target, Unsupported

_FP8_CAPABILITY = (8, 9)
_ALIGNMENT = 16  # of the 8-bit matrix kernels


class Torchao(Backend):
    must_compile = True
    needs_example = False

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        if not any(_layers_to_quantise(target) for target in targets):
            raise Unsupported("the targets have no linear layer that torchao could quantise")
        if self.options.scheme == "fp8":
            for target in targets:
                if torch.cuda.get_device_capability(target.device) < _FP8_CAPABILITY:
                    raise Unsupported("fp8 needs a GPU of compute capability 8.9 or later")
                if any(
                    layer.weight.dtype != torch.bfloat16 for layer in _layers_to_quantise(target)
                ):
                    raise Unsupported("torchao's row-wise fp8 needs --dtype bfloat16")

    def compile(self, target: Target) -> Callable[..., Any]:
        layers = _layers_to_quantise(target)
        target.is_traced = True
        target.follows |= {"weights", "storage", "settings", "autocast"}
        quantize_(target.module, self._config(), filter_fn=lambda layer, _: layer in layers)
        target.notes["quantised_layers"] = len(layers)
        blocks = _declared_blocks(target.module) if self.options.regional else []
        target.notes["regions"] = f"{len(blocks)} blocks" if blocks else "whole"
        for block in blocks:
            block.forward = torch.compile(block.forward, mode=self.options.mode)
        return target.forward if blocks else torch.compile(target.forward, mode=self.options.mode)

    def _config(self) -> Any:
        # By default these turn on coordinate-descent tuning and TF32 for the whole process.
        if self.options.scheme == "fp8":
            return Float8DynamicActivationFloat8WeightConfig(
                granularity=PerRow(), set_inductor_config=False
            )
        return Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)


def _declared_blocks(module: nn.Module) -> list[nn.Module]:
    names = getattr(module, "_repeated_blocks", None) or ()
    return [block for block in module.modules() if type(block).__name__ in names]


def _layers_to_quantise(target: Target) -> set[nn.Linear]:
    """Those inside the model's stacks of blocks.

    Embeddings, output projections, decoders and the modulation under each block's norms are a
    small part of the work and a large part of the error.
    """
    if target.method != "forward":
        return set()
    stacks = [module for module in target.module.modules() if isinstance(module, nn.ModuleList)]
    return {
        layer
        for stack in stacks
        for name, layer in stack.named_modules()
        if isinstance(layer, nn.Linear)
        and "norm" not in name
        and not (layer.in_features % _ALIGNMENT or layer.out_features % _ALIGNMENT)
    }
