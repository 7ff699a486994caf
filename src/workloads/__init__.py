"""The built-in workloads: known models, anything on the Hub, and the user's own."""

import re
from pathlib import Path
from typing import Any

from .. import WorkloadSpec, hookimpl
from ..toolkit.pipelines.options import CHECKPOINT_SUFFIXES
from .catalogue import REQUIRES, model_specs
from .options import CustomOptions, HubOptions, LumiereOptions

_HUB_NAME = re.compile(r"[\w][\w.-]*/[\w][\w.-]*")
_FUNCTION = re.compile(r"(.+\.py|(/.*/\./)?[\w.]+):\w+")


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
        *model_specs(),
        _lumiere("lumiere", description="Lumiere video; extra: lumiere"),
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
    is_path = name.startswith(("/", "./", "../")) or name.endswith(CHECKPOINT_SUFFIXES)
    if not (is_path or Path(name).is_dir() or _HUB_NAME.fullmatch(name)):
        return None
    return WorkloadSpec(
        name,
        f"{__name__}.hub:load",
        options=HubOptions,
        fixed={"source": name},
        check=f"{__name__}.hub:check",
        denoiser_config=f"{__name__}.denoiser_configs:of_source",
        requires=REQUIRES,
        resizable=True,
    )
