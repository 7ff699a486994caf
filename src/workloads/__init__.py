"""The built-in workloads: known models, anything on the Hub, and the user's own."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from .. import WorkloadSpec, hookimpl
from .options import CustomOptions, FluxOptions, HubOptions, HunyuanOptions, LumiereOptions

_REQUIRES = ("diffusers", "transformers", "accelerate")
_HUB_NAME = re.compile(r"[\w][\w.-]*/[\w][\w.-]*")
_FUNCTION = re.compile(r"(.+\.py|[\w.]+):\w+")

_FULL_SIZE = {"height": 1024, "width": 1024}
_TINY = {"height": 64, "width": 64, "steps": 4}


def _family(module: str, name: str, model: str, **fields: Any) -> WorkloadSpec:
    factory, check = f"{__name__}.{module}:{model}", f"{__name__}.checks:check_family"
    return WorkloadSpec(name, factory, check=check, requires=_REQUIRES, resizable=True, **fields)


_flux = partial(_family, "flux", options=FluxOptions)
_hunyuan = partial(_family, "hunyuan", options=HunyuanOptions, cuda_dtype="float16")


def _lumiere(name: str, **fields: Any) -> WorkloadSpec:
    return WorkloadSpec(
        name,
        f"{__name__}.lumiere:Lumiere",
        options=LumiereOptions,
        check=f"{__name__}.lumiere:check",
        requires=("lumiere_pytorch", "denoising_diffusion_pytorch"),
        cuda_dtype="float32",
        **fields,
    )


@hookimpl
def bench_register_workloads() -> list[WorkloadSpec]:
    return [
        _flux(
            "flux-dev",
            "FluxDev",
            description="FLUX.1-dev at its true size, 12 B parameters",
            defaults={**_FULL_SIZE, "steps": 28, "repository": "black-forest-labs/FLUX.1-dev"},
            cpu_dtype="bfloat16",
            default_priority=1,
            gpu_memory_gib=40,
        ),
        _flux(
            "flux-schnell",
            "FluxSchnell",
            description="FLUX.1-schnell at its true size: 4 steps, no guidance",
            defaults={
                **_FULL_SIZE,
                "steps": 4,
                "guidance": 0.0,
                "text_tokens": 256,
                "repository": "black-forest-labs/FLUX.1-schnell",
            },
            cpu_dtype="bfloat16",
        ),
        _flux(
            "flux-tiny",
            "FluxTiny",
            description="FLUX in miniature, for CPUs and tests",
            defaults={**_TINY, "text_tokens": 16},
            default_priority=0,
        ),
        _hunyuan(
            "hunyuan-dit",
            "HunyuanDit",
            description="HunyuanDiT v1.1 at its true size, 1.5 B parameters",
            defaults={
                **_FULL_SIZE,
                "steps": 50,
                "repository": "Tencent-Hunyuan/HunyuanDiT-v1.1-Diffusers",
            },
        ),
        _hunyuan(
            "hunyuan-dit-tiny",
            "HunyuanDitTiny",
            description="HunyuanDiT in miniature, for CPUs and tests",
            defaults=_TINY,
        ),
        _lumiere("lumiere", description="the Lumiere video model on 2x3x8x256x256; extra: lumiere"),
        _lumiere(
            "lumiere-tiny",
            description="Lumiere in miniature; extra: lumiere",
            defaults={"height": 16, "width": 16, "frames": 4, "depth": 1, "downsamples": 1},
        ),
    ]


@hookimpl
def bench_resolve_workload(name: str) -> WorkloadSpec | None:
    if _FUNCTION.fullmatch(name):
        return WorkloadSpec(
            name,
            f"{__name__}.custom:load",
            options=CustomOptions,
            fixed={"source": name},
            check=f"{__name__}.custom:check",
            resizable=True,
        )
    is_path = name.startswith(("/", "./", "../"))
    if not (is_path or Path(name).is_dir() or _HUB_NAME.fullmatch(name)):
        return None
    return WorkloadSpec(
        name,
        f"{__name__}.hub:load",
        options=HubOptions,
        fixed={"source": name},
        check=f"{__name__}.hub:check",
        requires=_REQUIRES,
        resizable=True,
    )
