"""The built-in backends. Most are presets of two compilers' options."""

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from .. import BackendSpec, Environment, FamilySpec, hookimpl
from .caches import CACHES
from .extrapolate import EXTRAPOLATE
from .fused import FAMILIES, is_a_default
from .options import (
    FUSED_REQUIRES,
    TRITON,
    AotiOptions,
    AttentionOptions,
    CompilerOptions,
    DispatchOptions,
    DynamoOptions,
    FusedOptions,
    InductorOptions,
    NexfortOptions,
    QuantisedOptions,
    SparseOptions,
)
from .toolchain import (
    aoti_obstacle,
    c_compiler_obstacle,
    eager_obstacle,
    fused_obstacle,
    inductor_obstacle,
)

# In full-size FLUX, fp8 linears move a step by about 0.06, and a skipped block by 0.12.
_EIGHT_BIT_TOLERANCE = 0.1
_WORTH_TRYING = ({"cuda_graphs": True}, {"channels_last": True}, {"fuse_qkv": True})
_ATTENTION_PACKAGES = {
    "flash": "flash_attn",
    "_flash_3": "flash_attn_interface",
    "sage": "sageattention",
    "xformers": "xformers",
}


def _cost(regional_s: float, whole_s: float) -> Callable[[CompilerOptions], float]:
    def cost(options: CompilerOptions) -> float:
        is_tuned = "autotune" in f"{options.mode} {options.config}"
        is_exhaustive = "EXHAUSTIVE" in options.config.values()
        return (regional_s if options.regional else whole_s) * (1, 10, 100)[
            is_tuned + is_exhaustive
        ]

    return cost


_INDUCTOR = BackendSpec(
    "inductor",
    f"{__name__}.inductor:Inductor",
    description="torch.compile of each whole target",
    options=InductorOptions,
    check=f"{__name__}.inductor:check",
    requires=("torch>=2.6",),
    obstacle=inductor_obstacle,
    compile_cost=_cost(25, 90),
    alternatives=_WORTH_TRYING,
)
_AOTI = BackendSpec(
    "aoti",
    f"{__name__}.aoti.backend:Aoti",
    description="AOTInductor, one package for each target",
    options=AotiOptions,
    check=f"{__name__}.aoti.backend:check",
    conflicts=("cache",),  # an exported graph keeps no state
    requires=("torch>=2.8",),
    obstacle=aoti_obstacle,
    compile_cost=_cost(80, 300),
    alternatives=_WORTH_TRYING,
)
_FUSED = BackendSpec(
    "fused",
    f"{__name__}.fused.backend:Fused",
    description="our Triton kernels for FLUX, Wan, Qwen-Image and more",
    options=FusedOptions,
    conflicts=("weights",),  # its kernels read only plain weights and ours
    includes=("fast-pipeline",),
    requires=FUSED_REQUIRES,
    takes_host_models=True,
    when_offloaded={"offload": "auto"},
    when_too_large={"offload": True},
    obstacle=fused_obstacle,
    default=is_a_default,
    compile_cost=6,
)
_FP8_LINEAR = BackendSpec(
    "fp8-linear",
    f"{__name__}.quantised.stage:QuantisedLinears",
    description="fp8 weights and activations in the blocks' linear layers",
    kind="weights",
    options=QuantisedOptions,
    fixed={"fp8": True},
    requires=("torch>=2.7",),
    tolerance=_EIGHT_BIT_TOLERANCE,
    compile_cost=1,
)
_FAST_ATTENTION = BackendSpec(
    "fast-attention",
    f"{__name__}.attention_kernels:KernelAttention",
    description="a lossless attention kernel for bfloat16 on Hopper",
    kind="attention",
    options=AttentionOptions,
    fixed={"name": "fast-attention"},
    devices=("cuda",),
    requires=(TRITON,),
    obstacle=fused_obstacle,
    compile_cost=5,
)
_NEXFORT = BackendSpec(
    "nexfort",
    f"{__name__}.nexfort:Nexfort",
    description="onediff's closed-source compiler, on torch 2.4",
    options=NexfortOptions,
    conflicts=("weights", "attention", "cache"),  # they need a later torch and diffusers
    obstacle=c_compiler_obstacle,
    compile_cost=600,
    tolerance=lambda options: 0.1 if options.quantize else None,
    environment=Environment(
        # Later nexfort releases lack a module that their Inductor modes import; these have no
        # wheel for Python 3.12; and diffusers 0.35 fails on torch 2.4.
        python="3.11",
        packages=(
            "torch==2.4.0",
            "triton==3.0.0",
            "nexfort==0.1.dev275",
            "onediff==1.2.0",
            "onediffx==1.2.0",
            "diffusers==0.34.0",
            "transformers==4.57.6",
            "accelerate==1.15.0",
            "numpy==1.26.4",
            "setuptools<81",  # torch 2.4 imports it without depending on it
        ),
        size_gb=5.2,
        unless_importable=("nexfort.inductor.codegen", "onediffx"),
    ),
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
            obstacle=eager_obstacle,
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
            description="max-autotune, channels-last and coordinate descent",
            defaults=_TUNED,
        ),
        replace(
            _INDUCTOR,
            name="inductor-exhaustive",
            description="exhaustive search of Triton GEMMs, in encoders too",
            defaults=_EXHAUSTIVE,
            devices=("cuda",),
        ),
        _AOTI,
        replace(
            _AOTI,
            name="aoti-regional",
            description="AOTInductor, one package for each kind of block",
            defaults={"regional": True},
        ),
        replace(
            _FUSED,
            fixed={"fp8": False, "int8": False, "skip": []},
            stacks_with=("fp8-linear", "int8-linear"),
        ),
        replace(
            _FUSED,
            name="fused-fp8",
            description="the same, with linear layers and attention in fp8",
            fixed={"fp8": True, "int8": False},
            default=False,
            tolerance=_EIGHT_BIT_TOLERANCE,
        ),
        replace(
            _FUSED,
            name="fused-int8",
            description="the same in int8, which is finer",
            fixed={"fp8": False, "int8": True},
            default=False,
            tolerance=_EIGHT_BIT_TOLERANCE,
        ),
        BackendSpec(
            "fast-pipeline",
            f"{__name__}.fast_pipeline:FastPipeline",
            description="faster text encoders, decoder and post-processing",
            kind="pipeline",
            requires=("diffusers",),
            compile_cost=3,
        ),
        _FP8_LINEAR,
        replace(
            _FP8_LINEAR,
            name="int8-linear",
            description="the same in int8, rotated against outliers; for any device",
            fixed={"fp8": False},
        ),
        _FAST_ATTENTION,
        *(
            replace(
                _FAST_ATTENTION,
                name=name,
                description=f"the same with {operands}",
                fixed={"name": name},
                tolerance=_EIGHT_BIT_TOLERANCE,
            )
            for name, operands in (
                ("int8-attention", "queries and keys in int8"),
                ("fp8-attention", "everything in fp8"),
            )
        ),
        replace(
            _FAST_ATTENTION,
            name="sparse-attention",
            factory=f"{__name__}.sparse_attention:SparseAttention",
            description="computes only the best blocks of a video's attention",
            options=SparseOptions,
            fixed={"name": "sparse-attention"},
            skips_work=True,
            compile_cost=8,
            strengths=[{"density": each} for each in (0.6, 0.45, 0.3, 0.22, 0.15, 0.1)],
        ),
        *(
            replace(_attention(name), description=f"the kernels of {package}", devices=("cuda",))
            for name, package in _ATTENTION_PACKAGES.items()
            if find_spec(package)
        ),
        EXTRAPOLATE,
        *CACHES,
        _NEXFORT,
    ]


@hookimpl
def bench_register_families() -> list[FamilySpec]:
    return FAMILIES


@hookimpl
def bench_resolve_backend(name: str) -> BackendSpec | None:
    if name.startswith("attention:"):
        return _attention(name.removeprefix("attention:"))
    if not name.startswith("dynamo:"):
        return None
    return BackendSpec(
        name,
        f"{__name__}.dynamo:Dynamo",
        options=DynamoOptions,
        fixed={"name": name.removeprefix("dynamo:")},
        check=f"{__name__}.dynamo:check",
        # Before that, Dynamo's graph calls the layers themselves, which looks uncompiled.
        requires=("torch>=2.5",) if name == "dynamo:eager" else (),
        compile_cost=50,
    )


def _attention(name: str) -> BackendSpec:
    return BackendSpec(
        f"attention:{name}",
        f"{__name__}.attention:Attention",
        kind="attention",
        options=DispatchOptions,
        fixed={"name": name},
        check=f"{__name__}.attention:check",
        requires=("diffusers>=0.35",),
        tolerance=lambda options: _EIGHT_BIT_TOLERANCE if options.is_lossy else None,
        compile_cost=0,
    )
