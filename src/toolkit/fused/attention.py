"""The attention of a fused model: the fastest kernel that its precision and its card allow."""

import inspect
from typing import Any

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
        # A user's replacement gets every call, and no scale, which it might ignore.
        self._is_patched = not inspect.isbuiltin(functional.scaled_dot_product_attention)
        self.query_factor = 1.0 if self._is_patched else head_dim**-0.5 / BASE_TWO
        """A norm can multiply the queries by this at no cost, which saves the kernel a step."""

    def obstacle(
        self,
        kernel: AttentionKernel,
        device: torch.device,
        dtype: torch.dtype,
        scale: float = BASE_TWO,
    ) -> str | None:
        if self._is_patched:
            return "would pass by the replaced scaled_dot_product_attention"
        if dtype != torch.bfloat16:
            return "needs bfloat16"
        return attention_obstacle(kernel, device, self._head_dim, scale)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch: int,
        mask: Tensor | None = None,
        *,
        is_scaled: bool = False,
    ) -> Tensor:
        """From rows, which are not copied, to rows. `mask` is `[batch, keys]`, and true for those
        that count. `is_scaled` says that the queries have their `query_factor`."""
        heads = query.shape[1] // self._head_dim
        shapes = [(x, (len(x) // batch, batch, heads, self._head_dim)) for x in (query, key, value)]
        q, k, v = (x.view(shape).permute(1, 2, 0, 3) for x, shape in shapes)
        attended = self._attended(q, k, v, mask, BASE_TWO if is_scaled else self._head_dim**-0.5)
        return attended.permute(2, 0, 1, 3).reshape(query.shape)

    def _attended(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
    ) -> Tensor:
        for kernel in self.kernels if mask is None else ():
            is_short = kernel is INT8_ATTENTION and key.shape[2] < _FEWEST_INT8_KEYS
            is_worth_it = is_faster(kernel, query, key) and not is_short
            if is_worth_it and not self.obstacle(kernel, key.device, key.dtype, scale):
                return kernel.operator(query, key, value, scale)  # type: ignore[no-any-return]
        options: dict[str, Any] = {} if self._is_patched else {"scale": scale}
        mask = None if mask is None else mask[:, None, None, :]
        return functional.scaled_dot_product_attention(query, key, value, attn_mask=mask, **options)
