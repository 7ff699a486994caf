"""Which components of a diffusers pipeline are its targets."""

from collections.abc import Collection
from typing import Any

from torch import nn

from .. import ConfigError, Part

_DENOISERS = ("transformer", "unet")
_DECODERS = ("vae", "vqvae", "movq")


def modules_of(pipeline: Any) -> dict[str, nn.Module]:
    components = pipeline.components.items()
    return {name: module for name, module in components if isinstance(module, nn.Module)}


def text_components(components: Collection[str]) -> list[str]:
    return [name for name in components if name.startswith(("text_encoder", "tokenizer"))]


def find_parts(components: Collection[str]) -> list[Part]:
    """The denoiser first, then the decoder, then the text encoders, which are not defaults."""
    denoisers = [name for name in _DENOISERS if name in components]
    if not denoisers:
        raise ConfigError(f"the pipeline has no denoiser: no {' or '.join(_DENOISERS)}")
    encoders = sorted(name for name in components if name.startswith("text_encoder"))
    return [
        *(Part(name, name) for name in denoisers),
        *(Part(f"{name}.decode", name, "decode") for name in _DECODERS if name in components),
        *(Part(name, name, default=False) for name in encoders),
    ]
