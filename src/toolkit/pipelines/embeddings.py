"""Prompt embeddings from files, in place of the text encoders."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file

from ...core.errors import ConfigError
from ..options import summarise

_MAIN = "prompt_embeds"


def load_embeddings(source: str | Mapping[str, str]) -> dict[str, torch.Tensor]:
    """By argument name: from one file of named tensors, or from a file for each argument."""
    if isinstance(source, str):
        return _read(source, _MAIN)
    embeddings = {}
    for argument, path in source.items():
        tensors = _read(path, argument)
        if argument not in tensors and len(tensors) > 1:
            raise ConfigError(f"embeddings: {path} holds {', '.join(tensors)}, and no {argument}")
        embeddings[argument] = tensors.get(argument, next(iter(tensors.values())))
    return embeddings


def for_batch(tensor: torch.Tensor, name: str, batch: int) -> torch.Tensor:
    if len(tensor) not in (1, batch):
        raise ConfigError(f"embeddings: {name} holds {len(tensor)} prompts, and batch is {batch}")
    return tensor.expand(batch, *tensor.shape[1:]).contiguous()


def _read(path: str, name_if_bare: str) -> dict[str, torch.Tensor]:
    try:
        if Path(path).suffix.lower() == ".safetensors":
            content = load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # each format has errors of its own
        is_pickled_code = "weights_only" in str(error)
        cause = "it holds more than tensors" if is_pickled_code else summarise(error)
        raise ConfigError(f"embeddings: cannot read {path}: {cause}") from None
    tensors = {name_if_bare: content} if isinstance(content, torch.Tensor) else content
    values = list(tensors.values()) if isinstance(tensors, dict) else []
    if not values or not all(isinstance(value, torch.Tensor) and value.dim() for value in values):
        raise ConfigError(f"embeddings: {path} must hold a tensor, or tensors by argument name")
    return {name: tensor.detach() for name, tensor in tensors.items()}
