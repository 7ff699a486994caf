"""The attention of a fused model: what a stage chose, or the fastest kernel for its precision."""

import re
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor
from torch.nn import functional

from ...kernels.attention import (
    BASE_TWO,
    FAST_ATTENTION,
    FP8_ATTENTION,
    INT8_ATTENTION,
    AttentionKernel,
    attention_obstacle,
    for_each_head,
    is_faster,
    is_supported,
)
from ..attention import Attend, attention_of_this_thread, in_place_of_torchs, is_torchs_or_ours

_KERNELS = {
    "model": (FAST_ATTENTION,),
    "fp8": (FP8_ATTENTION,),
    # With fewer keys, the lossless kernel is as fast.
    "int8": (replace(INT8_ATTENTION, fewest_keys=8192), FAST_ATTENTION),
}
_CAPTURABLE_BACKENDS = r"_?native\w*|_?flash(_3)?(_hub)?"
_FEWEST_MASKED_KEYS = 1024
"""From these on, any of our kernels beats torch's with a mask."""
_LARGEST_OFFSET = torch.iinfo(torch.int32).max


class AttentionChoice(NamedTuple):
    function: Attend
    """What stands in the place of `scaled_dot_product_attention`."""
    backend: Any = None
    """One of diffusers' attention backends, which then gets every call."""
    parallel_config: Any = None
    """diffusers', if the tokens are split among GPUs."""

    @classmethod
    def of_this_thread(cls, backend: Any = None) -> Self:
        return cls(attention_of_this_thread(), backend)


class Attention:
    def __init__(self, precision: str, head_dim: int, choice: AttentionChoice) -> None:
        chosen, backend, self._parallel_config = choice
        self._head_dim, self._backend = head_dim, backend
        self.kernels: tuple[AttentionKernel, ...] = _KERNELS[precision]
        if of_stage := getattr(chosen, "kernel", None):
            made_sparse = tuple(each.made_sparse() for each in self.kernels)
            self.kernels = made_sparse if of_stage.is_sparse else (of_stage,)
        # A user's replacement gets every call too. Neither gets a scale, which it might ignore.
        self._is_foreign = bool(backend) or not is_torchs_or_ours(chosen)
        self.query_factor = 1.0 if self._is_foreign else head_dim**-0.5 / BASE_TWO
        """A norm can multiply the queries by this at no cost, which saves the kernel a step."""

    @property
    def can_be_captured(self) -> bool:
        """Others may wait for the GPU, or launch past the capture as SageAttention does."""
        name = self._backend.value if self._backend else ""
        is_known = not self._is_foreign or bool(re.fullmatch(_CAPTURABLE_BACKENDS, name))
        return is_known and not self._parallel_config and not self.kernels[0].is_sparse

    @property
    def is_among_gpus(self) -> bool:
        return self._parallel_config is not None

    def obstacle(
        self,
        kernel: AttentionKernel,
        device: torch.device,
        dtype: torch.dtype,
        scale: float = BASE_TWO,
    ) -> str | None:
        if self._backend:
            return f"gives way to the attention backend {self._backend.value}"
        if self._is_foreign:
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
        has_all_keys: bool = False,
    ) -> Tensor:
        """From rows, which are not copied, to rows. `mask` is `[batch, keys]`, and true for those
        that count, or in int32 the number of first ones that do, or has four dimensions as torch's.
        Keys and values may have fewer heads. `is_scaled` says that the queries have their
        `query_factor`, and `has_all_keys` that there is nothing to fetch from other GPUs."""
        q, k, v = (
            x.view(-1, batch, x.shape[1] // self._head_dim, self._head_dim).permute(1, 2, 0, 3)
            for x in (query, key, value)
        )
        if mask is not None and mask.dtype == torch.bool and mask.shape[1:-1] == (1, 1):
            mask = mask.flatten(1)
        attend = self._among_gpus if self.is_among_gpus and not has_all_keys else self._attended
        attended = attend(q, k, v, mask, BASE_TWO if is_scaled else self._head_dim**-0.5)
        return attended.permute(2, 0, 1, 3).reshape(query.shape)

    def _among_gpus(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
    ) -> Tensor:
        """diffusers trades tokens for heads, and then asks torch to attend, which leads to us."""
        outer = attention_of_this_thread()

        def own_heads(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
            over_keys = None if (own := options["attn_mask"]) is None else own.flatten(1)
            with in_place_of_torchs(outer):
                return self._attended(query, key, value, over_keys, scale)

        with in_place_of_torchs(outer if self._backend else own_heads):
            return self._by_diffusers(query, key, value, mask, self._parallel_config)

    def _by_diffusers(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, parallel_config: Any
    ) -> Tensor:
        by_token = (each.transpose(1, 2) for each in (query, key, value))
        split = {"parallel_config": parallel_config} if parallel_config else {}
        attended: Tensor = dispatch_attention_fn(
            *by_token, _for_torch(mask, key), backend=self._backend, **split
        )
        return attended.transpose(1, 2)

    def _attended(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
    ) -> Tensor:
        is_slow_in_torch = mask is not None and key.shape[2] >= _FEWEST_MASKED_KEYS
        last_resort = self.kernels[-1] if is_slow_in_torch else None
        for kernel in self.kernels if is_supported(query, key, value, scale, mask) else ():
            is_worth_it = kernel is last_resort or is_faster(kernel, query, key)
            if is_worth_it and not self.obstacle(kernel, key.device, key.dtype, scale):
                return kernel(query, key, value, scale, mask)
        query, key, value = (_within_int32(for_each_head(x, query)) for x in (query, key, value))
        if self._backend and (mask is None or mask.dim() < 4):  # few backends take the others
            return self._by_diffusers(query, key, value, mask, None)
        options: dict[str, Any] = {} if self._is_foreign else {"scale": scale}
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask=_for_torch(mask, key), **options
        )


def _for_torch(mask: Tensor | None, key: Tensor) -> Tensor | None:
    if mask is not None and mask.dim() == 1:
        mask = torch.arange(key.shape[2], device=mask.device) < mask[:, None]
    return mask[:, None, None, :] if mask is not None and mask.dim() == 2 else mask


def _within_int32(heads: Tensor) -> Tensor:
    """torch's kernels find a token by a 32-bit offset, and in rows those span the whole batch."""
    return heads.contiguous() if heads.shape[2] * heads.stride(2) > _LARGEST_OFFSET else heads
