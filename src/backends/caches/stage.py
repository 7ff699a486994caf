"""Switch one of diffusers' step caches on, and start it afresh in every generation."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from functools import partial
from typing import Any

from diffusers import hooks

from ... import ALL_CHANGES, Backend, Target, Unsupported
from ...toolkit.generations import at_each_generation, calling_pipeline, require_schedule
from ...toolkit.hooks import hooks_of
from ...toolkit.options import summarise
from . import CacheOptions, MagCacheOptions, SeaCacheOptions

_NO_CONTEXT = "No cache context is set"


class StepCache(Backend):
    needs_example = False
    options: CacheOptions

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        require_schedule(pipeline)
        models = [target.module for target in targets if _takes_a_cache(target)]
        if not models:
            raise Unsupported(f"diffusers has no step cache for {type(targets[0].module).__name__}")
        for model in models:
            if model.is_cache_enabled:
                raise Unsupported(f"{type(model).__name__} already has a step cache")
            if isinstance(self.options, SeaCacheOptions) and not _is_known_to_seacache(model):
                raise Unsupported(
                    "diffusers has SeaCache only for Wan's text-to-video and Cosmos 3"
                )
            self._config_for(pipeline, model, steps=1)

    def compile_pipeline(self, pipeline: Any, targets: Sequence[Target]) -> None:
        self._pipeline = pipeline
        super().compile_pipeline(pipeline, targets)

    def compile(self, target: Target) -> Callable[..., Any]:
        target.follows |= ALL_CHANGES
        if not _takes_a_cache(target):
            return target.forward
        model: Any = target.module
        config_for = partial(self._config_for, self._pipeline, model)
        config = config_for(steps=1)
        try:
            model.enable_cache(config)
        except (ValueError, IndexError) as error:  # for blocks that it does not know or find
            raise Unsupported(f"{target.name}: {summarise(error)}") from error

        def begin(steps: int) -> None:
            if isinstance(self.options, MagCacheOptions):  # its hooks hold this very object
                vars(config).update(vars(config_for(steps=steps)))
            _forget(model)

        return at_each_generation(self._pipeline, begin, _explained(model.forward))

    def _config_for(self, pipeline: Any, model: Any, steps: int) -> Any:
        kind, given = getattr(hooks, self.options.config_class), _given(self.options)
        if "current_timestep_callback" in {field.name for field in fields(kind)}:
            if not hasattr(type(pipeline), "current_timestep"):
                raise Unsupported(
                    f"{type(pipeline).__name__} does not tell this cache its timestep"
                )
            given["current_timestep_callback"] = partial(_current_timestep, pipeline)
        if isinstance(self.options, MagCacheOptions):
            given["num_inference_steps"] = steps
            if "mag_ratios" not in given:
                if type(model).__name__ != "FluxTransformer2DModel":
                    raise Unsupported(
                        "magcache needs the option mag_ratios for any model but FLUX.1; "
                        "diffusers' MagCacheConfig(calibrate=True) measures them"
                    )
                given["mag_ratios"] = hooks.mag_cache.FLUX_MAG_RATIOS
        return kind(**given)


def check(options: CacheOptions) -> None:
    """diffusers' own checks. MagCache's need a model, and are made with it."""
    if not isinstance(options, MagCacheOptions):
        getattr(hooks, options.config_class)(**_given(options))


def _given(options: CacheOptions) -> dict[str, Any]:
    return {k: v for k, v in asdict(options).items() if v is not None and k != "targets"}


def _takes_a_cache(target: Target) -> bool:
    """A ControlNet has the method too, but no pipeline tells it when a step begins."""
    is_denoiser = target.method == "forward" and "ControlNet" not in type(target.module).__name__
    return is_denoiser and hasattr(target.module, "enable_cache")


def _current_timestep(pipeline: Any) -> Any:
    if not hasattr(type(caller := calling_pipeline(pipeline)), "current_timestep"):
        raise Unsupported(f"{type(caller).__name__} does not tell this cache its timestep")
    return caller.current_timestep


def _is_known_to_seacache(model: Any) -> bool:
    """On any other, it would log a line and skip nothing."""
    if type(model).__name__ == "WanTransformer3DModel":
        return bool(model.config.in_channels == model.config.out_channels)
    return type(model).__name__ == "Cosmos3OmniTransformer"


def _forget(model: Any) -> None:
    """The pipeline has already named this call's context, which a reset would drop."""
    for module in model.modules():
        for hook in (hook for hook in hooks_of(module).values() if hook._is_stateful):
            managers = [each for each in vars(hook).values() if hasattr(each, "set_context")]
            contexts = [manager._context for manager in managers]
            hook.reset_state(module)
            for manager, context in zip(managers, contexts, strict=True):
                manager.set_context(context)


def _explained(forward: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        except ValueError as error:
            if _NO_CONTEXT not in str(error):
                raise
            raise Unsupported("this pipeline does not support diffusers' step caches") from error

    call.__wrapped__ = forward  # type: ignore[attr-defined]
    return call
