"""Tensors inside nested arguments and outputs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from itertools import chain
from typing import Any, TypeVar

import torch

from .torch_private import tree_leaves, tree_map_only

T = TypeVar("T")


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], Any], tree: T) -> T:
    mapped: T = tree_map_only(torch.Tensor, function, tree)
    return mapped


def named_leaves(tree: Any, prefix: str = "") -> dict[str, Any]:
    """By their dotted path of keys, fields and positions."""
    children: Iterable[tuple[Any, Any]]
    if isinstance(tree, Mapping):
        children = tree.items()
    elif is_dataclass(tree) and not isinstance(tree, type):
        children = ((field.name, getattr(tree, field.name)) for field in fields(tree))
    elif isinstance(tree, tuple | list):
        children = enumerate(tree)
    elif len(leaves := tree_leaves(tree)) == 1 and leaves[0] is tree:
        return {prefix: tree}
    else:
        children = enumerate(leaves)
    named = (named_leaves(child, f"{prefix}.{key}".lstrip(".")) for key, child in children)
    return {name: leaf for each in named for name, leaf in each.items()}


def named_tensors(tree: Any) -> dict[str, torch.Tensor]:
    return {k: leaf for k, leaf in named_leaves(tree).items() if isinstance(leaf, torch.Tensor)}


def weights_in(module: torch.nn.Module, recurse: bool = True) -> list[torch.Tensor]:
    """Parameters and buffers. Some models override `parameters()`, to train only a few."""
    named = chain(module.named_parameters(recurse=recurse), module.named_buffers(recurse=recurse))
    return [tensor for _, tensor in named]


def shapes_in(tree: Any) -> tuple[tuple[torch.dtype, torch.Size], ...]:
    return tuple((tensor.dtype, tensor.shape) for tensor in tensors_in(tree))


def copied(tree: T) -> T:
    """A copy with all that compilers specialise on: strides, inference mode and shared tensors."""
    copies: dict[int, torch.Tensor] = {}

    def copy_once(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = _copy_with_strides(tensor)
        return copies[id(tensor)]

    return map_tensors(copy_once, tree)


def describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def synchronize(device: torch.device) -> None:
    """Wait for every stream of the device."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _copy_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_inference() != torch.is_inference_mode_enabled():
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            return _copy_with_strides(tensor)
    if tensor.numel() == 0:
        return tensor.clone()
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in dimensions)
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
