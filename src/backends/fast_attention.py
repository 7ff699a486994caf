"""The stage `fast-attention`, for any model that calls `scaled_dot_product_attention`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import Backend, BackendOptions, Target, Unsupported
from ..kernels.attention import HEAD_DIMS, fast_attention, is_faster, is_supported, obstacle_on
from ..toolkit.blocks import run_examples
from ..toolkit.models import autocast_dtype

_torch_attention = functional.scaled_dot_product_attention


class FastAttention(Backend):
    needs_example = False

    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        self._calls: dict[str, Counter[str]] = {}

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        for target in targets:
            for head_dim in HEAD_DIMS:
                if obstacle := obstacle_on(target.device, head_dim):
                    raise Unsupported(f"fast-attention {obstacle}")
            # A step cache would not survive a call outside its pipeline.
            can_run = target.calls and not getattr(target.module, "is_cache_enabled", False)
            if can_run and target.method == "forward" and target.name not in self._calls:
                self._calls[target.name] = _count_calls(target)
        if self._calls and not any(calls["kernel"] for calls in self._calls.values()):
            raise Unsupported(
                "fast-attention takes none of this model's attention: it needs bfloat16, heads of "
                "64 or 128, no mask, and long sequences"
            )

    def settings(self) -> AbstractContextManager[object]:
        return _in_place_of_torchs(_attention)

    def compile(self, target: Target) -> Callable[..., Any]:
        if calls := self._calls.get(target.name):
            target.notes["attention_calls"] = dict(calls)
        return target.forward


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if (scale := _scale_if_taken(query, key, value, *args, **kwargs)) is None:
        return _torch_attention(query, key, value, *args, **kwargs)
    output: Tensor = fast_attention(query, key, value, scale)
    return output


def _scale_if_taken(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> float | None:
    is_plain = attn_mask is None and not dropout_p and not is_causal
    is_plain = is_plain and autocast_dtype("cuda") in (None, torch.bfloat16)
    is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    is_taken = is_plain and not is_trained and is_supported(query, key, value, scale)
    return scale if is_taken and is_faster(query, key) else None


def _count_calls(target: Target) -> Counter[str]:
    """In the target's example calls, by where each goes."""
    calls = Counter(kernel=0, torch=0)

    def counted(*args: Any, **kwargs: Any) -> Tensor:
        calls["torch" if _scale_if_taken(*args, **kwargs) is None else "kernel"] += 1
        return _attention(*args, **kwargs)

    with _in_place_of_torchs(counted):
        run_examples(target)
    return calls


@contextmanager
def _in_place_of_torchs(attention: Callable[..., Tensor]) -> Iterator[None]:
    before = functional.scaled_dot_product_attention
    functional.scaled_dot_product_attention = attention
    try:
        yield
    finally:
        functional.scaled_dot_product_attention = before
