"""The built-in backends. Most are presets of two compilers' options."""

from dataclasses import replace
from typing import Any

from .. import BackendSpec, hookimpl
from .options import AotiOptions, InductorOptions

_INDUCTOR = BackendSpec(
    "inductor",
    f"{__name__}.inductor:Inductor",
    description="torch.compile of each whole target",
    options=InductorOptions,
    check=f"{__name__}.inductor:check",
)
_AOTI = BackendSpec(
    "aoti",
    f"{__name__}.aoti.backend:Aoti",
    description="torch.export and AOTInductor, one package for each target",
    options=AotiOptions,
    check=f"{__name__}.aoti.backend:check",
)

_TUNED: dict[str, Any] = {
    "mode": "max-autotune",
    "fullgraph": True,
    "channels_last": True,
    "config": {
        "conv_1x1_as_mm": True,
        "coordinate_descent_tuning": True,
        "coordinate_descent_check_all_directions": True,
        "epilogue_fusion": False,
    },
}
_EXHAUSTIVE: dict[str, Any] = {
    "targets": "all",
    "config": {
        "max_autotune_gemm": True,  # without it the next two do nothing
        "max_autotune_gemm_backends": "TRITON",
        "max_autotune_gemm_search_space": "EXHAUSTIVE",
        "cutlass.compile_opt_level": "-O3",
        "cutlass.use_fast_math": True,
    },
}


@hookimpl
def bench_register_backends() -> list[BackendSpec]:
    return [
        BackendSpec(
            "eager",
            f"{__name__}.eager:Eager",
            description="no compiler: the baseline of every run",
            baseline=True,
            default=True,
        ),
        _INDUCTOR,
        replace(
            _INDUCTOR,
            name="inductor-regional",
            description="torch.compile of each repeated block",
            defaults={"regional": True},
            default=True,
        ),
        replace(
            _INDUCTOR,
            name="inductor-max-autotune",
            description="max-autotune with channels-last and coordinate descent",
            defaults=_TUNED,
        ),
        replace(
            _INDUCTOR,
            name="inductor-exhaustive",
            description="exhaustive search of Triton GEMMs, text encoders included",
            defaults=_EXHAUSTIVE,
            devices=("cuda",),
        ),
        _AOTI,
        replace(
            _AOTI,
            name="aoti-regional",
            description="AOTInductor, one package for each kind of block",
            defaults={"regional": True},
            default=True,
        ),
    ]
