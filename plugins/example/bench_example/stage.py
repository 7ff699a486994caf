"""Imported only in the worker."""

from collections.abc import Sequence
from typing import Any

import torch

from bench_backends import ALL_CHANGES, Backend, Target
from bench_backends.toolkit.blocks import block_linears


class Rounded(Backend):
    """Shows what storing the weights in fp8 would cost in accuracy."""

    def compile_pipeline(self, pipeline: Any, targets: Sequence[Target]) -> None:
        paths = block_linears(targets)
        for target in targets:
            for path in paths[target.name]:
                weight = target.module.get_parameter(f"{path}.weight")
                weight.copy_(weight.to(torch.float8_e4m3fn))
            target.follows |= ALL_CHANGES  # it keeps no copy of anything
