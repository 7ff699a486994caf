"""Quantise the linear layers that see many tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torchao.quantization import (
    Float8DynamicActivationFloat8WeightConfig,
    Int8DynamicActivationInt8WeightConfig,
    PerRow,
    quantize_,
)

from bench_backends import ALL_CHANGES, Backend, Target, Unsupported
from bench_backends.toolkit.blocks import block_linears

_FP8_CAPABILITY = (8, 9)
_ALIGNMENT = 16  # of the 8-bit matrix kernels


class Torchao(Backend):
    needs_example = False

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        paths = block_linears(targets, self.options.skip, _ALIGNMENT)
        for target in targets if self.options.scheme == "fp8" else ():
            if torch.cuda.get_device_capability(target.device) < _FP8_CAPABILITY:
                raise Unsupported("fp8 needs a GPU of compute capability 8.9 or later")
            weights = (target.module.get_parameter(f"{path}.weight") for path in paths[target.name])
            if any(weight.dtype != torch.bfloat16 for weight in weights):
                raise Unsupported("torchao's row-wise fp8 needs --dtype bfloat16")

    def compile_pipeline(self, pipeline: Any, targets: Sequence[Target]) -> None:
        by_target = block_linears(targets, self.options.skip, _ALIGNMENT)
        for target in (target for target in targets if by_target[target.name]):
            for path in by_target[target.name]:
                quantize_(target.module.get_submodule(path), self._config())
            target.notes["quantised_layers"] = len(by_target[target.name])
            # The quantised weights are the model's own, and give no gradients.
            target.follows |= ALL_CHANGES - {"gradients"}

    def _config(self) -> Any:
        # By default these turn on coordinate-descent tuning and TF32 for the whole process.
        if self.options.scheme == "fp8":
            return Float8DynamicActivationFloat8WeightConfig(
                granularity=PerRow(), set_inductor_config=False
            )
        return Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
