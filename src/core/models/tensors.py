"""Tensors inside nested arguments and outputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from itertools import chain, pairwise, starmap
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


@contextmanager
def in_mode_of(tensor: torch.Tensor) -> Iterator[None]:
    """To make its new `.data`, which must be an inference tensor just if it is one itself."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        yield


def merged(
    parts: Sequence[torch.Tensor],
    empty: Callable[[Sequence[int], torch.dtype], torch.Tensor] | None = None,
) -> torch.Tensor:
    """One contiguous tensor, of which the parts become views, so that there is no second copy.

    It is in memory from `empty`. Without that, parts that lie side by side stay where they are.
    """
    first, sizes = parts[0], [*map(len, parts)]
    shape = sum(sizes), *first.shape[1:]
    is_packed = all(part.is_contiguous() for part in parts)
    if not empty and is_packed and all(starmap(_are_neighbours, pairwise(parts))):
        return first.detach().as_strided(shape, first.stride())
    with in_mode_of(first):
        whole = empty(shape, first.dtype) if empty else first.new_empty(shape)
        for part, rows in zip(parts, whole.split(sizes), strict=True):
            part.data = rows.copy_(part)
    return whole


def _are_neighbours(first: torch.Tensor, second: torch.Tensor) -> bool:
    is_next = first.storage_offset() + first.numel() == second.storage_offset()
    return is_next and first.untyped_storage() is second.untyped_storage()


def describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def synchronize(device: torch.device) -> None:
    """Wait for every stream of the device."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _copy_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_inference() != torch.is_inference_mode_enabled():
        with in_mode_of(tensor):
            return _copy_with_strides(tensor)
    if tensor.numel() == 0:
        return tensor.clone()
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in dimensions)
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
