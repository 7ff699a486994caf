"""What a model family for the fused backends is written from.

Activations are matrices with a row for each token and sample, token by token: row `r` is token
`r // batch` of sample `r % batch`. Text and image tokens are then two plain ranges of rows, which
separate matmuls can write, at any batch size. Blocks hand each other views of such matrices.
"""

from ...kernels.gate import gated
from ...kernels.head_norm import RotaryInHalves, qk_norm_rope_, rotary_table
from .blocks import JointBlock, Mlp, ParallelBlock, SerialBlock
from .family import Family, Kernels, is_stock_step, once
from .padding import Trimmed, to_whole_tiles, without_masked_tokens
from .projections import CrossAttention, SelfAttention
from .stream import Stream, joined, to_rows

__all__ = [
    "CrossAttention",
    "Family",
    "JointBlock",
    "Kernels",
    "Mlp",
    "ParallelBlock",
    "RotaryInHalves",
    "SelfAttention",
    "SerialBlock",
    "Stream",
    "Trimmed",
    "gated",
    "is_stock_step",
    "joined",
    "once",
    "qk_norm_rope_",
    "rotary_table",
    "to_rows",
    "to_whole_tiles",
    "without_masked_tokens",
]
