"""Which components of a diffusers pipeline are its targets."""

import re
from collections.abc import Collection
from typing import Any

from torch import nn

from ...core.contract.workload import Part
from ...core.errors import ConfigError

_DENOISER = re.compile(r"transformer|unet")
_AUTOENCODER = re.compile(r"vae|movq|vqgan")
_NO_TARGET = re.compile(r"scheduler|tokenizer|processor|feature_extractor|guider|safety_checker")


def modules_of(pipeline: Any) -> dict[str, nn.Module]:
    components = pipeline.components.items()
    return {name: module for name, module in components if isinstance(module, nn.Module)}


def text_components(components: Collection[str]) -> list[str]:
    return [name for name in components if name.startswith(("text_encoder", "tokenizer"))]


def find_parts(pipeline: Any) -> list[Part]:
    """Every module, with the denoiser first. A run drops those that it never calls."""
    attached = {name: each for name, each in vars(pipeline).items() if isinstance(each, nn.Module)}
    parts: dict[nn.Module, Part] = {}
    for name, module in (modules_of(pipeline) | attached).items():
        if name == "safety_checker":  # it works on NumPy arrays
            continue
        is_decoder = hasattr(module, "decode")
        # Of the rest, a run finds out for itself which are called in the denoising loop.
        is_model = hasattr(module, "register_to_config") or hasattr(module, "nets")
        is_default = bool(is_model or _DENOISER.match(name)) and "encoder" not in name
        part = _decoder(name) if is_decoder else Part(name, name, default=is_default)
        parts.setdefault(module, part)
    ordered = sorted(parts.values(), key=_order)
    if not ordered or ordered[0].method != "forward" or not ordered[0].default:
        raise ConfigError("the pipeline has no denoiser, such as a transformer or a unet")
    return ordered


def find_surroundings(pipeline: Any) -> list[Part]:
    encoders = text_components(modules_of(pipeline))
    found = [Part("text encoding", "", "encode_prompt")] if encoders else []
    if getattr(pipeline, "video_processor", None) is not None:
        found.append(Part("post-processing", "video_processor", "postprocess_video"))
    elif getattr(pipeline, "image_processor", None) is not None:
        found.append(Part("post-processing", "image_processor", "postprocess"))
    return [part for part in found if hasattr(part.module(pipeline), part.method)]


def possible_targets(components: Collection[str]) -> list[str]:
    """The names that `find_parts` could give, before anything is loaded."""
    modules = (name for name in components if not _NO_TARGET.search(name))
    return [_decoder(name).name if _AUTOENCODER.search(name) else name for name in sorted(modules)]


def _decoder(name: str) -> Part:
    return Part(f"{name}.decode", name, "decode")


def _order(part: Part) -> tuple[bool, bool, bool, str]:
    return not part.default, part.method != "forward", not _DENOISER.match(part.name), part.name
