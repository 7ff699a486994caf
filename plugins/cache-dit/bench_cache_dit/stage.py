"""Put DBCache on each denoiser that cache-dit knows, and leave the pipeline's class alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import cache_dit
from cache_dit.caching.block_adapters import BlockAdapterRegister
from torch import nn

from bench_backends import Backend, Target, Unsupported
from bench_backends.toolkit.block_cache import BlockCache, Step, refusal, require_one_gpu
from bench_backends.toolkit.generations import require_schedule
from bench_backends.toolkit.hooks import patched_forward
from bench_backends.toolkit.options import summarise

from . import NAME, DBCacheOptions


class DBCache(Backend):
    needs_example = False

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        require_schedule(pipeline)
        denoisers = [target.module for target in targets if _is_known(target)]
        if not denoisers:
            raise refusal(NAME, f"has no adapter for {type(targets[0].module).__name__}")
        for model in denoisers:
            require_one_gpu(NAME, model)
            if getattr(model, "is_cache_enabled", False) or getattr(model, "_is_cached", False):
                raise Unsupported(f"{type(model).__name__} already has a step cache")

    def compile_pipeline(self, pipeline: Any, targets: Sequence[Target]) -> None:
        for target in filter(_is_known, targets):
            target.install(_Cache(NAME, pipeline, target).enable(target, self.options))


class _Cache(BlockCache):
    def enable(self, target: Target, options: DBCacheOptions) -> Callable[..., Any]:
        given = {k: v for k, v in asdict(options).items() if v is not None and k != "targets"}
        order = given.pop("taylorseer_order", None)
        # Each branch of guidance gets contexts of its own, however many calls a step has.
        config = cache_dit.DBCacheConfig(**given, enable_separate_cfg=False)
        calibrator = cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=order) if order else None
        model: Any = self.model

        def patch() -> None:
            cache_dit.enable_cache(model, cache_config=config, calibrator_config=calibrator)

        try:
            forward = patched_forward(target, patch)
        except (AssertionError, ValueError) as error:  # its checks of the model
            raise self.refusal(f"fails on {type(model).__name__}: {summarise(error)}") from error
        lists = [each for each in model.modules() if isinstance(each, nn.ModuleList)]
        self.skippable = [block for each in lists for block in each]
        self.warm_up_steps = max(1, config.max_warmup_steps)
        self._manager = model._context_manager
        contexts = self._manager._cached_context_manager.values()
        self._settings = [each._init_kwargs for each in contexts]
        return self.around(forward)

    def new_state(self) -> dict[str, Any]:
        return {}

    @contextmanager
    def using(self, state: dict[str, Any], step: Step) -> Iterator[None]:
        self._manager._cached_context_manager = state
        try:
            if not state:
                for settings in self._settings:
                    self._manager.new_context(**settings)
            yield
        finally:
            self._manager._cached_context_manager, self._manager._current_context = {}, None


def _is_known(target: Target) -> bool:
    """cache-dit goes by the start of a class's name, which a ControlNet shares with its model."""
    is_denoiser = target.method == "forward" and "ControlNet" not in type(target.module).__name__
    return is_denoiser and bool(BlockAdapterRegister.is_supported(target.module))
