"""Triton kernels. None is specialised on the number of rows, so a new shape compiles nothing."""

from .fp8 import Quantised, quantise
from .group_norm import group_norm_silu
from .head_norm import normalise_heads_
from .residual_norm import residual_norm

__all__ = ["Quantised", "group_norm_silu", "normalise_heads_", "quantise", "residual_norm"]
