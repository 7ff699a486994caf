"""Drive the hooks of diffusers' caches: hand them each call's state, and tell them its step."""

import copy
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

from diffusers import hooks

from ... import Call, Target
from ...toolkit.block_cache import BlockCache, Step
from ...toolkit.hooks import hooks_of, patched_forward
from ...toolkit.models import named_leaves
from ...toolkit.options import missing_requirements, summarise
from . import (
    CacheOptions,
    FasterCacheOptions,
    FirstBlockOptions,
    MagCacheOptions,
    PyramidOptions,
    SeaCacheOptions,
    TaylorSeerOptions,
)

_NEEDS_TIMESTEP_CALLBACK = bool(missing_requirements(["diffusers>=0.44"]))


def given_options(options: CacheOptions) -> dict[str, Any]:
    return {k: v for k, v in asdict(options).items() if v is not None and k != "targets"}


@dataclass
class _State:
    values: list[Any]
    """For each of the places where the hooks keep their state."""
    calls: int = 0


class HookedCache(BlockCache):
    def __init__(self, options: CacheOptions, pipeline: Any, target: Target) -> None:
        super().__init__(options.stage, pipeline, target)
        self.config_class, self.given = getattr(hooks, options.config_class), given_options(options)
        self._named = threading.local()

    def check_model(self) -> None:
        """Before anything is changed."""

    def make_config(self) -> Any:
        return self.config_class(**self.given)

    def context_of(self, step: Step, is_first: bool) -> dict[str, Any]:
        """The fields of diffusers' `CacheContext` that this cache reads."""
        return {}

    def prepare(self, step: Step) -> None:
        """Called once the hooks have the call's state and context."""

    def enable(self, target: Target) -> Callable[..., Any]:
        self.config = self.make_config()
        forward, added = self._add_hooks(target)
        attributes = [each for hook in added for each in vars(hook).values()]
        self.managers = list({each: None for each in attributes if hasattr(each, "set_context")})
        self._places = [(manager, "_state_cache") for manager in self.managers]
        # Before diffusers 0.44, the caches of attention had one state for all contexts.
        self._places += [(hook, "state") for hook in added if "state" in vars(hook)]
        self._blank = [getattr(*place) for place in self._places]
        # Pipelines call these from any thread, while another thread's call may be under way.
        vars(self.model).update(cache_context=self._name_call, _reset_stateful_cache=self._reset)
        return self.around(forward)

    def new_state(self) -> _State:
        return _State([copy.copy(each) for each in self._blank])

    def branch_name(self) -> object:
        return getattr(self._named, "name", None)

    def is_on(self) -> bool:
        return self.model._cache_config is self.config

    @contextmanager
    def using(self, state: _State, step: Step) -> Iterator[None]:
        context = self.context_of(step, is_first=not state.calls)
        state.calls += 1
        try:
            self._hand_over(state.values)
            with self._own_context("call", **context):
                self.prepare(step)
                yield
        finally:
            self._hand_over(self._blank)

    def _hand_over(self, values: list[Any]) -> None:
        for (owner, attribute), value in zip(self._places, values, strict=True):
            setattr(owner, attribute, value)

    def _add_hooks(self, target: Target) -> tuple[Callable[..., Any], list[Any]]:
        model: Any = self.model
        before = {layer: hooks_of(layer) for layer in model.modules()}

        def added() -> list[tuple[Any, str, Any]]:
            found = ((layer, *item) for layer in before for item in hooks_of(layer).items())
            return [(layer, name, hook) for layer, name, hook in found if name not in before[layer]]

        def add() -> None:
            try:
                model.enable_cache(self.config)
                self.skippable = [layer for layer, _, _ in added() if layer is not model]
                problem = None if self.skippable else "its options match no layer"
            except (ValueError, IndexError) as error:  # for blocks that it does not know or find
                problem = summarise(error).removesuffix(".")
            if problem:
                for layer, name, _ in added():
                    layer._diffusers_hook.remove_hook(name, recurse=False)
                model._cache_config = None
                raise self.refusal(f"can skip nothing in {type(model).__name__}: {problem}")

        return patched_forward(target, add), [hook for _, _, hook in added()]

    def _own_context(self, name: str, **fields: Any) -> Any:
        own = getattr(type(self.model), "cache_context", None)  # diffusers 0.34 has none
        return own(self.model, name, **fields) if own else nullcontext()

    @contextmanager
    def _name_call(self, name: str, **fields: Any) -> Iterator[None]:
        if not self.is_on():
            with self._own_context(name, **fields):
                yield
            return
        self._named.name = name
        try:
            yield
        finally:
            self._named.name = None

    def _reset(self, recurse: bool = True) -> None:
        with self.lock():
            type(self.model)._reset_stateful_cache(self.model, recurse)  # type: ignore[attr-defined]


class _OfResiduals(HookedCache):
    """It stores what all the blocks added, and the model's code between them still runs."""

    def check_call(self, call: Call) -> None:
        # The trial finds these too, but not a weak ControlNet among the roundings of 16 bits.
        for path, leaf in named_leaves(call.kwargs).items():
            if "control" in path and hasattr(leaf, "shape"):
                raise self.refusal(f"would add {path.partition('.')[0]} twice in a skipped step")


class _MagCache(_OfResiduals):
    def check_model(self) -> None:
        if "mag_ratios" not in self.given and type(self.model).__name__ != "FluxTransformer2DModel":
            raise self.refusal(
                "needs the option mag_ratios for any model but FLUX.1; "
                "diffusers' MagCacheConfig(calibrate=True) measures them"
            )
        ratios = self._ratios()
        if not any(abs(1 - ratio) <= self._config_for(ratios, 1).threshold for ratio in ratios):
            raise self.refusal("can skip nothing, since no ratio is within the threshold of 1")

    def make_config(self) -> Any:
        return self._config_for(self._ratios(), 1)

    def prepare(self, step: Step) -> None:
        if step.is_trial:
            config = self._config_for([1.0], step.total, retention_ratio=0)
        else:
            config = self._config_for(self._ratios(), step.total)
        vars(self.config).update(vars(config))  # its hooks hold this very object
        for manager in self.managers:  # they would count from the model's first call
            manager.get_state().step_index = step.number

    def _ratios(self) -> Any:
        return self.given.get("mag_ratios", hooks.mag_cache.FLUX_MAG_RATIOS)

    def _config_for(self, ratios: Any, steps: int, **changes: Any) -> Any:
        changes |= {"mag_ratios": ratios, "num_inference_steps": steps}
        return self.config_class(**self.given | changes)


class _SeaCache(_OfResiduals):
    def check_model(self) -> None:
        model: Any = self.model
        kind = type(model).__name__
        is_wan = kind == "WanTransformer3DModel"
        is_text_to_video = is_wan and model.config.in_channels == model.config.out_channels
        if not (is_text_to_video or kind == "Cosmos3OmniTransformer"):
            raise self.refusal("is only for Wan's text-to-video and Cosmos 3")

    def enable(self, target: Target) -> Callable[..., Any]:
        forward = super().enable(target)
        self.warm_up_steps = max(1, self.config.retention_steps)
        # In Cosmos 3, its hook on the model skips layers that have none of their own.
        self.skippable = [*self.skippable, *getattr(self.model, "layers", ())]
        return forward

    def context_of(self, step: Step, is_first: bool) -> dict[str, Any]:
        return {"step_index": step.number, "num_inference_steps": step.total, "sigma": step.sigma}


class _TaylorSeer(HookedCache):
    def check_model(self) -> None:
        if self.given.get("use_lite_mode") and not self._projections():
            kind = type(self.model).__name__
            raise self.refusal(f"with use_lite_mode needs a layer proj_out, which {kind} lacks")

    def _projections(self) -> list[str]:
        return [name for name, _ in self.model.named_children() if name.endswith("proj_out")]

    def make_config(self) -> Any:
        config = super().make_config()
        # Each output keeps its dtype, since extrapolating would multiply the rounding to bfloat16.
        config.taylor_factors_dtype = None
        if config.use_lite_mode:  # diffusers' own would extrapolate a video and forget its sound
            config.use_lite_mode, config.cache_identifiers = False, self._projections()
            config.skip_predict_identifiers = list(hooks.taylorseer_cache._BLOCK_IDENTIFIERS)
        self.warm_up_steps = config.disable_cache_before_step
        return config


class _OfAttention(HookedCache):
    _timestep = math.inf

    def make_config(self) -> Any:
        if _NEEDS_TIMESTEP_CALLBACK:
            return self.config_class(**self.given, current_timestep_callback=lambda: self._timestep)
        return super().make_config()

    def context_of(self, step: Step, is_first: bool) -> dict[str, Any]:
        self._timestep = self._timestep_that_skips() if step.is_trial else step.timestep
        if is_first:  # outside every range, or FasterCache in diffusers 0.43 skips with no history
            self._timestep = math.inf
        return {"timestep": self._timestep}

    def _timestep_that_skips(self) -> float:
        """The one that lies in the most of the ranges in use."""
        ranges = self._ranges()
        edges = sorted({edge for each in ranges for edge in each})
        middles = [(low + high) / 2 for low, high in pairwise(edges)]
        return float(max(middles, key=lambda t: sum(a < t < b for a, b in ranges), default=0))

    def _ranges(self) -> list[Any]:
        settings = vars(self.config)
        return [
            settings[f"{kind}_attention_timestep_skip_range"]
            for kind in ("spatial", "temporal", "cross")
            if (settings.get(f"{kind}_attention_block_skip_range") or 1) > 1
        ]


class _FasterCache(_OfAttention):
    def prepare(self, step: Step) -> None:
        """These enlarge the guidance of a skipped step on purpose, which is no fault."""
        for name in ("alpha_low_frequency", "alpha_high_frequency"):
            usual = self.given.get(name, getattr(self.config_class, name))
            setattr(self.config, name, 1.0 if step.is_trial else usual)

    def _ranges(self) -> list[Any]:
        if self.config.is_guidance_distilled:
            return super()._ranges()
        return [*super()._ranges(), self.config.unconditional_batch_timestep_skip_range]


def cache_class(options: CacheOptions) -> type[HookedCache]:
    classes: dict[type[CacheOptions], type[HookedCache]] = {
        FirstBlockOptions: _OfResiduals,
        MagCacheOptions: _MagCache,
        SeaCacheOptions: _SeaCache,
        TaylorSeerOptions: _TaylorSeer,
        PyramidOptions: _OfAttention,
        FasterCacheOptions: _FasterCache,
    }
    return classes[type(options)]
