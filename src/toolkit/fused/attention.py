"""The attention of a fused model: the fastest kernel that its precision and its card allow."""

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

_KERNELS = {
    "model": (FAST_ATTENTION,),
    "fp8": (FP8_ATTENTION,),
    "int8": (INT8_ATTENTION, FAST_ATTENTION),
}
_FEWEST_INT8_KEYS = 8192
"""With fewer, the lossless kernel is as fast."""


class Attention:
    def __init__(self, precision: str, head_dim: int) -> None:
        self.kernels, self._head_dim = _KERNELS[precision], head_dim
        self.query_factor = head_dim**-0.5 / BASE_TWO
        """Queries must be multiplied by this, which their norm does at no cost."""

    def obstacle(
        self, kernel: AttentionKernel, device: torch.device, dtype: torch.dtype
    ) -> str | None:
        if dtype != torch.bfloat16:
            return "needs bfloat16"
        return attention_obstacle(kernel, device, self._head_dim, BASE_TWO)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, batch: int, mask: Tensor | None = None
    ) -> Tensor:
        """From rows, which are not copied, to rows. `mask` is `[batch, keys]`, and true for those
        that count."""
        heads = query.shape[1] // self._head_dim
        shapes = [(x, (len(x) // batch, batch, heads, self._head_dim)) for x in (query, key, value)]
        q, k, v = (x.view(shape).permute(1, 2, 0, 3) for x, shape in shapes)
        return self._attended(q, k, v, mask).permute(2, 0, 1, 3).reshape(query.shape)

    def _attended(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        for kernel in self.kernels if mask is None else ():
            if kernel is INT8_ATTENTION and key.shape[2] < _FEWEST_INT8_KEYS:
                continue
            if is_faster(kernel, query, key) and not self.obstacle(kernel, key.device, key.dtype):
                return kernel.operator(query, key, value, BASE_TWO)  # type: ignore[no-any-return]
        mask = None if mask is None else mask[:, None, None, :]
        return functional.scaled_dot_product_attention(query, key, value, mask, scale=BASE_TWO)
