"""What static code is specialised on: everything about a call but the values in its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..core.torch_private import tree_flatten, tree_unflatten


class TensorSlot(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    device: torch.device

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)} on {self.device}"


class Constant(NamedTuple):
    """A value that is baked into the code. With its type, since 1 == 1.0 == True."""

    kind: type
    value: Any

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Signature:
    """A nested value with its tensors taken out."""

    structure: Any
    leaves: tuple[TensorSlot | Constant, ...]

    def filled(self, tensors: Sequence[torch.Tensor]) -> Any:
        supply = iter(tensors)
        leaves = [
            next(supply) if isinstance(leaf, TensorSlot) else leaf.value for leaf in self.leaves
        ]
        return tree_unflatten(leaves, self.structure)

    def difference(self, given: "Signature") -> str:
        """For two signatures of calls: the first argument in which they differ."""
        built_for, got = self._arguments(), given._arguments()
        for name in dict.fromkeys([*built_for, *got]):
            before, now = built_for.get(name, "nothing"), got.get(name, "nothing")
            if before != now:
                return f"argument {name} was {before}, and is now {now}"
        return "the arguments are arranged differently"

    def _arguments(self) -> dict[object, Any]:
        args, kwargs = tree_unflatten(list(self.leaves), self.structure)
        return {**dict(enumerate(args)), **kwargs}


def split(tree: Any) -> tuple[Signature, list[torch.Tensor]]:
    leaves, structure = tree_flatten(tree)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return Signature(structure, tuple(map(_abstract, leaves))), tensors


def split_call(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Signature, list[torch.Tensor]]:
    return split((tuple(args), dict(sorted(kwargs.items()))))


def _abstract(leaf: Any) -> TensorSlot | Constant:
    if isinstance(leaf, torch.Tensor):
        return TensorSlot(leaf.dtype, leaf.shape, leaf.device)
    if isinstance(leaf, torch.Generator):
        return Constant(torch.Generator, _NO_GENERATOR)
    return Constant(type(leaf), leaf)


class _NoGenerator:
    """Pipelines pass `vae.decode` a new generator that it ignores. Drawing from this one raises."""

    def __repr__(self) -> str:
        return "a generator"


_NO_GENERATOR = _NoGenerator()
