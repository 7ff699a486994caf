"""Switch one of diffusers' step caches on, or refuse a model that it does not know."""

from collections.abc import Callable, Sequence
from typing import Any

from diffusers import hooks

from ... import Backend, Target, Unsupported
from ...toolkit.block_cache import refusal, require_one_gpu
from ...toolkit.generations import require_schedule
from . import CacheOptions, FirstBlockOptions, MagCacheOptions
from .hooked import cache_class, given_options


class StepCache(Backend):
    needs_example = False
    options: CacheOptions

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        require_schedule(pipeline)
        name = self.options.stage
        denoisers = [target for target in targets if _takes_a_cache(target)]
        if not denoisers:
            model = type(targets[0].module).__name__
            raise refusal(name, f"cannot run, since diffusers has no step cache for {model}")
        for target in denoisers:
            if target.module.is_cache_enabled:
                raise Unsupported(f"{type(target.module).__name__} already has a step cache")
            if isinstance(self.options, FirstBlockOptions):
                require_one_gpu(name, target.module)
            cache_class(self.options)(self.options, pipeline, target).check_model()

    def compile_pipeline(self, pipeline: Any, targets: Sequence[Target]) -> None:
        self._pipeline = pipeline
        super().compile_pipeline(pipeline, targets)

    def compile(self, target: Target) -> Callable[..., Any]:
        if not _takes_a_cache(target):
            return target.forward
        return cache_class(self.options)(self.options, self._pipeline, target).enable(target)


def check(options: CacheOptions) -> None:
    """diffusers' own checks. MagCache's need a model, and are made with it."""
    if not isinstance(options, MagCacheOptions):
        getattr(hooks, options.config_class)(**given_options(options))


def _takes_a_cache(target: Target) -> bool:
    """A ControlNet has the method too, but its outputs are those of the blocks that are skipped."""
    is_denoiser = target.method == "forward" and "ControlNet" not in type(target.module).__name__
    return is_denoiser and hasattr(target.module, "enable_cache")
