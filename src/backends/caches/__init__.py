"""diffusers' step caches as stages. An option that is None keeps diffusers' default."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ... import BackendOptions, BackendSpec
from ...toolkit.options import require_positive


@dataclass(frozen=True, kw_only=True)
class CacheOptions(BackendOptions):
    stage: ClassVar[str]
    config_class: ClassVar[str]


@dataclass(frozen=True, kw_only=True)
class _Thresholded(CacheOptions):
    threshold: float | None = None

    def __post_init__(self) -> None:
        require_positive(self, "threshold")


@dataclass(frozen=True, kw_only=True)
class FirstBlockOptions(_Thresholded):
    stage = "cache:first-block"
    config_class = "FirstBlockCacheConfig"


@dataclass(frozen=True, kw_only=True)
class MagCacheOptions(_Thresholded):
    stage = "cache:magcache"
    config_class = "MagCacheConfig"
    max_skip_steps: int | None = None
    retention_ratio: float | None = None
    mag_ratios: list[float] | None = None


@dataclass(frozen=True, kw_only=True)
class SeaCacheOptions(_Thresholded):
    stage = "cache:seacache"
    config_class = "SeaCacheConfig"
    residual_order: int | None = None
    retention_steps: int | None = None
    cache_end_steps: int | None = None
    max_consecutive_cached: int | None = None
    power_exp: float | None = None


@dataclass(frozen=True, kw_only=True)
class TaylorSeerOptions(CacheOptions):
    stage = "cache:taylorseer"
    config_class = "TaylorSeerCacheConfig"
    cache_interval: int | None = None
    disable_cache_before_step: int | None = None
    disable_cache_after_step: int | None = None
    max_order: int | None = None
    skip_predict_identifiers: list[str] | None = None
    cache_identifiers: list[str] | None = None
    use_lite_mode: bool | None = None

    def __post_init__(self) -> None:
        require_positive(self, "cache_interval", "disable_cache_before_step")


@dataclass(frozen=True, kw_only=True)
class _OfAttention(CacheOptions):
    spatial_attention_block_skip_range: int = 2
    temporal_attention_block_skip_range: int | None = None
    spatial_attention_timestep_skip_range: list[int] | None = None
    temporal_attention_timestep_skip_range: list[int] | None = None
    spatial_attention_block_identifiers: list[str] | None = None
    temporal_attention_block_identifiers: list[str] | None = None

    def __post_init__(self) -> None:
        given = vars(self).items()
        require_positive(self, *(name for name, _ in given if name.endswith("block_skip_range")))
        for name, value in given:
            if isinstance(value, list) and name.endswith("range") and len(value) != 2:
                raise ValueError(f"{name} must be a first and a last timestep, got {value}")


@dataclass(frozen=True, kw_only=True)
class PyramidOptions(_OfAttention):
    stage = "cache:pyramid-attention"
    config_class = "PyramidAttentionBroadcastConfig"
    cross_attention_block_skip_range: int | None = None
    cross_attention_timestep_skip_range: list[int] | None = None
    cross_attention_block_identifiers: list[str] | None = None


@dataclass(frozen=True, kw_only=True)
class FasterCacheOptions(_OfAttention):
    stage = "cache:fastercache"
    config_class = "FasterCacheConfig"
    low_frequency_weight_update_timestep_range: list[int] | None = None
    high_frequency_weight_update_timestep_range: list[int] | None = None
    alpha_low_frequency: float | None = None
    alpha_high_frequency: float | None = None
    unconditional_batch_skip_range: int | None = None
    unconditional_batch_timestep_skip_range: list[int] | None = None
    tensor_format: str | None = None
    is_guidance_distilled: bool = True
    """False makes it take a batch for the two halves of guidance, which few pipelines have."""


def _cache(
    options: type[CacheOptions],
    description: str,
    dial: str,
    values: Sequence[float],
    **beside: Any,
) -> BackendSpec:
    return BackendSpec(
        options.stage,
        f"{__name__}.stage:StepCache",
        description=description,
        kind="cache",
        options=options,
        # The others keep their state by cache context, which we restore in its form of 0.41.
        requires=() if issubclass(options, _OfAttention) else ("diffusers>=0.41",),
        check=f"{__name__}.stage:check",
        compile_cost=0,
        strengths=[{dial: value, **beside} for value in values],
    )


_THRESHOLDS = (0.03, 0.05, 0.08, 0.12, 0.18, 0.27, 0.4)
_SKIP_RANGE = "spatial_attention_block_skip_range"

CACHES = [
    _cache(
        FirstBlockOptions,
        "skips a step if its first block changed little",
        "threshold",
        _THRESHOLDS,
    ),
    _cache(
        MagCacheOptions,
        "skips steps by a model's known magnitudes",
        "threshold",
        _THRESHOLDS,
    ),
    _cache(
        TaylorSeerOptions,
        "extrapolates layers' outputs between full steps",
        "cache_interval",
        (2, 3, 5),
        use_lite_mode=True,  # otherwise it skips attention alone
    ),
    _cache(
        SeaCacheOptions,
        "skips a step if its latents changed little",
        "threshold",
        _THRESHOLDS,
    ),
    _cache(
        PyramidOptions,
        "uses attention's outputs for several steps",
        _SKIP_RANGE,
        (2, 3, 4),
    ),
    _cache(
        FasterCacheOptions,
        "extrapolates attention's outputs",
        _SKIP_RANGE,
        (2, 3, 4),
    ),
]
