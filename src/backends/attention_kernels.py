"""Our attention kernels as stages, for any model that calls `scaled_dot_product_attention`."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import Backend, Target, Unsupported
from ..kernels.attention import (
    FAST_ATTENTION,
    FP8_ATTENTION,
    HEAD_DIMS,
    INT8_ATTENTION,
    AttentionKernel,
    attention_obstacle,
    is_faster,
    is_supported,
)
from ..kernels.key_mask import padding_of
from ..kernels.launching import run_in_threads
from ..toolkit.attention import in_place_of_torchs, torch_attention
from ..toolkit.blocks import run_examples
from ..toolkit.models import autocast_dtype
from .options import AttentionOptions

_KERNELS = {each.name: each for each in (FAST_ATTENTION, INT8_ATTENTION, FP8_ATTENTION)}
_KERNELS["sparse-attention"] = FAST_ATTENTION.made_sparse()


class KernelAttention(Backend):
    needs_example = False
    _ROUTES: tuple[str, ...] = ("kernel", "torch")
    """Where a call may go. The stage is of use only with the first."""
    _LENGTH = "long sequences"

    def __init__(self, options: AttentionOptions) -> None:
        super().__init__(options)
        self._name, self._kernel = options.name, _KERNELS[options.name]
        self._calls: dict[str, Counter[str]] = {}

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        kernel = self._kernel
        for target in targets:
            checks = [partial(attention_obstacle, kernel, target.device, d) for d in HEAD_DIMS]
            for obstacle in filter(None, run_in_threads(checks)):
                raise Unsupported(f"{self._name} {obstacle}")
            # A step cache would not survive a call outside its pipeline.
            can_run = target.calls and not getattr(target.module, "is_cache_enabled", False)
            if can_run and target.method == "forward" and target.name not in self._calls:
                self._calls[target.name] = self._count_calls(target)
        dtypes = {weight.dtype for target in targets for weight in target.module.parameters()}
        could_take = torch.bfloat16 in (*dtypes, autocast_dtype("cuda"))
        taken = (each[self._ROUTES[0]] for each in self._calls.values())
        if not (any(taken) if self._calls else could_take):
            raise Unsupported(
                f"{self._name} takes none of this model's attention: it needs bfloat16, heads of "
                f"64 or 128, {self._LENGTH}, and no mask but one of booleans for padding"
            )

    def settings(self) -> AbstractContextManager[object]:
        return in_place_of_torchs(_ATTENTIONS[self._name])

    def compile(self, target: Target) -> Callable[..., Any]:
        if calls := self._calls.get(target.name):
            target.notes["attention_calls"] = dict(calls)
        return target.forward

    def _route(self, query: Tensor, key: Tensor, is_taken: bool) -> str:
        return "kernel" if is_taken else "torch"

    def _count_calls(self, target: Target) -> Counter[str]:
        """In the target's example calls, by where each goes."""
        calls = Counter(dict.fromkeys(self._ROUTES, 0))

        def counted(query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            taken = _scale_and_mask_if_taken(self._kernel, query, key, *args, **kwargs)
            mask = taken and taken[1]
            is_left = mask is not None and mask.dim() == 3 and padding_of(mask) is None
            calls[self._route(query, key, taken is not None and not is_left)] += 1
            return _ATTENTIONS[self._name](query, key, *args, **kwargs)

        with in_place_of_torchs(counted):
            run_examples(target)
        return calls


def _attention_by(kernel: AttentionKernel) -> Callable[..., Tensor]:
    def attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (taken := _scale_and_mask_if_taken(kernel, query, key, value, *args, **kwargs)) is None:
            return torch_attention(query, key, value, *args, **kwargs)
        return kernel(query, key, value, *taken)

    vars(attention)["kernel"] = kernel  # for the fused backends, which call it directly
    return attention


_ATTENTIONS = {name: _attention_by(kernel) for name, kernel in _KERNELS.items()}
"""Made once, since Dynamo would take a new function for a reason to recompile."""


def _scale_and_mask_if_taken(
    kernel: AttentionKernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[float, Tensor | None] | None:
    if query.is_nested or query.dim() != 4:
        return None
    mask = over_keys = None
    if attn_mask is not None:
        is_square = attn_mask.shape[2:] == (query.shape[2], key.shape[2]) == (key.shape[2],) * 2
        if attn_mask.shape[1:-1] != (1, 1) and not (is_square and attn_mask.shape[1] == 1):
            return None
        over_keys = attn_mask[:, 0, 0]
        mask = attn_mask[:, 0] if is_square else over_keys
    is_plain = not dropout_p and not is_causal
    is_plain = is_plain and autocast_dtype("cuda") in (None, torch.bfloat16)
    is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    is_taken = is_plain and not is_trained and is_supported(query, key, value, scale, over_keys)
    return (scale, mask) if is_taken and is_faster(kernel, query, key) else None
