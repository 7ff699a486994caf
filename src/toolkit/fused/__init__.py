"""What a model family for the fused backends is written from.

Activations are matrices with a row for each token and sample, token by token: row `r` is token
`r // batch` of sample `r % batch`. Text and image tokens are then two plain ranges of rows, which
separate matmuls can write, at any batch size. Blocks hand each other views of such matrices.
"""

from ...kernels.head_norm import qk_norm_rope_
from .blocks import JointBlock, Mlp, ParallelBlock, SelfAttention
from .family import Family, Kernels
from .stream import Stream, joined, to_rows

__all__ = [
    "Family",
    "JointBlock",
    "Kernels",
    "Mlp",
    "ParallelBlock",
    "SelfAttention",
    "Stream",
    "joined",
    "qk_norm_rope_",
    "to_rows",
]
