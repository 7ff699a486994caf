"""Triton kernels. None is specialised on the number of rows, so a new shape compiles nothing."""

from ....kernels.linear_8bit import Quantised
from .fp8 import quantise
from .group_norm import group_norm_silu
from .grouped_linear import GroupedLinear
from .head_norm import Rotary, normalise_heads_
from .image_sum import with_bias
from .launching import compiled_on_first_call
from .residual_norm import residual_norm

__all__ = [
    "GroupedLinear",
    "Quantised",
    "Rotary",
    "compiled_on_first_call",
    "group_norm_silu",
    "normalise_heads_",
    "quantise",
    "residual_norm",
    "with_bias",
]
