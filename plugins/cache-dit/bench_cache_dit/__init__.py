"""cache-dit's DBCache, as a stage. The options have cache-dit's names."""

from dataclasses import dataclass

from bench_backends import BackendOptions, BackendSpec, hookimpl
from bench_backends.toolkit.options import require_positive

NAME = "cache:dbcache"
_THRESHOLDS = (0.03, 0.05, 0.08, 0.12, 0.18, 0.27, 0.4)


@dataclass(frozen=True, kw_only=True)
class DBCacheOptions(BackendOptions):
    """An option that is None keeps cache-dit's default."""

    residual_diff_threshold: float | None = None
    Fn_compute_blocks: int | None = None
    Bn_compute_blocks: int | None = None
    max_warmup_steps: int | None = None
    warmup_interval: int | None = None
    max_cached_steps: int | None = None
    max_continuous_cached_steps: int | None = None
    max_accumulated_residual_diff_threshold: float | None = None
    taylorseer_order: int | None = None
    """Switches on the TaylorSeer calibrator, which extrapolates what the skipped blocks add."""

    def __post_init__(self) -> None:
        require_positive(
            self,
            "residual_diff_threshold",
            "Fn_compute_blocks",
            "warmup_interval",
            "taylorseer_order",
        )
        for name in ("Bn_compute_blocks", "max_warmup_steps"):
            if (getattr(self, name) or 0) < 0:
                raise ValueError(f"{name} must be at least 0, got {getattr(self, name)}")


@hookimpl
def bench_register_backends() -> list[BackendSpec]:
    # cache-dit's own 8 blocks and 8 steps would leave a small model or a short schedule uncached.
    bold = {"Fn_compute_blocks": 1, "max_warmup_steps": 4}
    return [
        BackendSpec(
            name=NAME,
            factory="bench_cache_dit.stage:DBCache",
            description="skips a step if its first blocks changed little",
            kind="cache",
            options=DBCacheOptions,
            requires=("cache_dit",),
            env={"CACHE_DIT_LOG_LEVEL": "warning"},
            compile_cost=0,
            strengths=[{"residual_diff_threshold": each, **bold} for each in _THRESHOLDS],
            alternatives=[{"taylorseer_order": 1}],
        )
    ]
