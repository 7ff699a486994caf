"""The attention of a fused model: the fastest kernel that its precision and its card allow."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.attention import (
    BASE_TWO,
    FAST_ATTENTION,
    FP8_ATTENTION,
    INT8_ATTENTION,
    AttentionKernel,
    attention_obstacle,
    is_faster,
)

KERNELS = {
    "model": (FAST_ATTENTION,),
    "fp8": (FP8_ATTENTION,),
    "int8": (INT8_ATTENTION, FAST_ATTENTION),
}
_FEWEST_INT8_KEYS = 8192
"""With fewer, the lossless kernel is as fast."""


class Attention:
    def __init__(self, kernels: Sequence[AttentionKernel], head_dim: int) -> None:
        self.kernels, self._head_dim = kernels, head_dim
        self.query_factor = head_dim**-0.5 / BASE_TWO
        """Queries must be multiplied by this, which their norm does at no cost."""

    def obstacle(
        self, kernel: AttentionKernel, device: torch.device, dtype: torch.dtype
    ) -> str | None:
        if dtype != torch.bfloat16:
            return "needs bfloat16"
        return attention_obstacle(kernel, device, self._head_dim, BASE_TWO)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """From `[tokens, batch, width]` views, which are not copied, to rows."""
        heads = (-1, self._head_dim)
        q, k, v = (x.unflatten(2, heads).permute(1, 2, 0, 3) for x in (query, key, value))
        return self._attended(q, k, v).permute(2, 0, 1, 3).reshape(-1, query.shape[2])

    def _attended(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        for kernel in self.kernels:
            if kernel is INT8_ATTENTION and key.shape[2] < _FEWEST_INT8_KEYS:
                continue
            if is_faster(kernel, query, key) and not self.obstacle(kernel, key.device, key.dtype):
                return kernel.operator(query, key, value, BASE_TWO)  # type: ignore[no-any-return]
        return functional.scaled_dot_product_attention(query, key, value, scale=BASE_TWO)
