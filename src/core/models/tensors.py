"""Tensors inside nested arguments and outputs."""

from itertools import chain
from typing import Any, TypeVar

import torch

from .torch_private import tree_leaves, tree_map_only

T = TypeVar("T")


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def weights_in(module: torch.nn.Module, recurse: bool = True) -> list[torch.Tensor]:
    """Parameters and buffers. Some models override `parameters()`, to train only a few."""
    named = chain(module.named_parameters(recurse=recurse), module.named_buffers(recurse=recurse))
    return [tensor for _, tensor in named]


def shapes_in(tree: Any) -> tuple[tuple[torch.dtype, torch.Size], ...]:
    return tuple((tensor.dtype, tensor.shape) for tensor in tensors_in(tree))


def copied(tree: T) -> T:
    """A copy with the very same strides. Compilers specialise on them, and `clone` would not."""
    copy: T = tree_map_only(torch.Tensor, _copy_with_strides, tree)
    return copy


def describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def synchronize(device: torch.device) -> None:
    """Wait for every stream of the device."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _copy_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() == 0:
        return tensor.clone()
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in dimensions)
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
