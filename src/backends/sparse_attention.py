"""The stage `sparse-attention`: which steps are sparse, and which tokens are text."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import Call, Target, Unsupported
from ..kernels.sparse_attention import FEWEST_TOKENS, Plan, current_plan, is_long
from ..toolkit.generations import current_generation
from ..toolkit.models import forward_parameters, original_module, tensors_in
from ..toolkit.schedule import takes_a_timestep, timestep_reader
from .attention_kernels import KernelAttention
from .options import SparseOptions

_DENSE_SHARE = 5
"""SGLang keeps the first 10 of 50 steps dense."""


class SparseAttention(KernelAttention):
    options: SparseOptions
    _ROUTES = ("sparse", "short", "cross", "other")
    _LENGTH = f"self-attention among {FEWEST_TOKENS:,} tokens or more"

    def __init__(self, options: SparseOptions) -> None:
        super().__init__(options)
        self._skipped_flops: dict[str, Tensor | float] = {}

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        self._pipeline = pipeline
        has_schedule = hasattr(getattr(pipeline, "scheduler", None), "timesteps")
        if self.options.dense_steps != 0 and not has_schedule:
            raise Unsupported(
                "sparse-attention needs a pipeline with a scheduler, to keep the first steps "
                "dense; for a model alone, set dense_steps = 0"
            )
        if not any(map(self._is_denoiser, targets)):
            raise Unsupported("sparse-attention needs a target that takes a timestep")
        super().check(pipeline, targets)

    def compile(self, target: Target) -> Callable[..., Any]:
        if self._is_denoiser(target):
            skipped, name = self._skipped_flops, target.name
            skipped[name] = 0
            target.skipped_flops = lambda: float(skipped[name])
        return super().compile(target)

    def wrap(self, target: Target) -> Callable[..., Any]:
        if target.name not in self._skipped_flops:
            return target.forward
        model, options = original_module(target.module), self.options
        first, read_timestep = next(iter(forward_parameters(model)), ""), timestep_reader(model)

        def count_text(latents: Any, query: Tensor) -> int:
            count = target.notes["text_tokens"] = text_tokens(model, latents, query)
            return count

        # Only these two are hidden from a user's own torch.compile, and not the model.
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def begin(args: Any, kwargs: dict[str, Any]) -> None:
            text = functools.partial(count_text, args[0] if args else kwargs.get(first))
            is_dense = self._is_dense_step(read_timestep(Call(args, kwargs)))
            current_plan.set(
                None if is_dense else Plan(options.density, options.dense_layers, text)
            )

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def end() -> None:
            plan = current_plan.get()
            current_plan.set(None)
            if plan and plan.skipped_flops is not None:
                with target.lock():
                    before = self._skipped_flops[target.name]
                    self._skipped_flops[target.name] = before + plan.skipped_flops.double()

        @functools.wraps(target.forward, updated=())
        def planned(*args: Any, **kwargs: Any) -> Any:
            begin(args, kwargs)
            try:
                return target.forward(*args, **kwargs)
            finally:
                end()

        return planned

    def _is_denoiser(self, target: Target) -> bool:
        needs_no_step = self.options.dense_steps == 0 and not hasattr(self._pipeline, "components")
        model = original_module(target.module)
        return target.method == "forward" and (needs_no_step or takes_a_timestep(model))

    def _is_dense_step(self, timestep: Any) -> bool:
        if (count := self.options.dense_steps) == 0:
            return False
        schedule = current_generation(self._pipeline, timestep).schedule
        count = math.ceil(len(schedule.source) / _DENSE_SHARE) if count is None else count
        return schedule.index is None or schedule.index < count

    def _route(self, query: Tensor, key: Tensor, is_taken: bool) -> str:
        if query.is_nested or query.dim() != 4:
            return "other"
        if not is_long(query, key):
            return "short" if query.shape[2] == key.shape[2] else "cross"
        return "sparse" if is_taken else "other"


def text_tokens(model: nn.Module, latents: Any, query: Tensor) -> int:
    """Those that the latents do not account for, in patches of any power of two.

    More than a quarter of the tokens means that the guess is wrong.
    """
    channels = getattr(getattr(model, "config", None), "in_channels", None)
    if not isinstance(channels, int):
        return 0
    batch, _, tokens, _ = query.shape
    patches = sum(each.numel() for each in tensors_in(latents)) // channels // batch
    while patches > tokens:
        patches //= 2
    return tokens - patches if 4 * (tokens - patches) <= tokens else 0
