"""Count the floating-point operations of matrix products, convolutions and attention."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from ..models.torch_private import cpu_attention_op, forget_traced_code


def count_flops(work: Callable[[], object]) -> int:
    """Call it only before compiling: it empties Dynamo's caches."""
    counter = FlopCounterMode(display=False, custom_mapping={cpu_attention_op(): _attention_flops})
    # The fused path of nn.MultiheadAttention is one operator that the counter does not know.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with counter:
            work()
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        forget_traced_code()  # Dynamo never again compiles code that it met under the counter
    return counter.get_total_flops()


def _attention_flops(
    query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: Any, **__: Any
) -> int:
    """Queries times keys, and weights times values, from the shapes of the three."""
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
