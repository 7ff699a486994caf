"""Which workloads the fused backend joins unasked. Imports no torch, and needs no network."""

import json
from pathlib import Path

_KNOWN = (
    "flux-dev",
    "flux-schnell",
    "flux-tiny",
    "hunyuan-dit",
    "hunyuan-dit-tiny",
    "black-forest-labs/FLUX.1-dev",
    "black-forest-labs/FLUX.1-schnell",
    "Tencent-Hunyuan/HunyuanDiT-v1.1-Diffusers",
)
_PIPELINES = ("FluxPipeline", "HunyuanDiTPipeline")


def fused_is_a_default(workload: str, device: str) -> bool:
    return device == "cuda" and (workload in _KNOWN or _pipeline_in(Path(workload)) in _PIPELINES)


def _pipeline_in(folder: Path) -> object:
    try:
        return json.loads((folder / "model_index.json").read_bytes())["_class_name"]
    except (OSError, ValueError, LookupError, TypeError):
        return None  # if it is a damaged pipeline, the workload's own check says so
