"""What static code is specialised on: everything about a call but the values in its tensors."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, is_dataclass
from enum import Enum
from numbers import Number
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten, treespec_dumps, treespec_loads

from ..core.models.tensors import named_tensors

_PLAIN = (NoneType, Number, str, Enum, torch.dtype, torch.device)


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

    @property
    def is_opaque(self) -> bool:
        """Comparing two calls cannot tell whether its contents changed, as with a KV cache."""
        value = self.value
        if not isinstance(value, Hashable) or (is_dataclass(value) and named_tensors(value)):
            return True
        has_state = getattr(value, "__dict__", None) or getattr(value, "__slots__", None)
        return bool(has_state) and not callable(value) and hash(value) == object.__hash__(value)


@dataclass(frozen=True)
class Signature:
    """A nested value with its tensors taken out."""

    structure: Any
    leaves: tuple[TensorSlot | Constant, ...]

    @property
    def slots(self) -> list[TensorSlot]:
        return [leaf for leaf in self.leaves if isinstance(leaf, TensorSlot)]

    def filled(self, tensors: Sequence[torch.Tensor]) -> Any:
        supply = iter(tensors)
        leaves = [
            next(supply) if isinstance(leaf, TensorSlot) else leaf.value for leaf in self.leaves
        ]
        return tree_unflatten(leaves, self.structure)

    def without_sizes(self) -> object:
        """Equal for calls that differ only in the sizes of their tensors."""
        leaves = (
            leaf._replace(shape=torch.Size([0] * len(leaf.shape)))
            if isinstance(leaf, TensorSlot)
            else leaf
            for leaf in self.leaves
        )
        return self.structure, tuple(leaves)

    def opaque_types(self) -> list[str]:
        opaque = (leaf for leaf in self.leaves if isinstance(leaf, Constant) and leaf.is_opaque)
        return list(dict.fromkeys(leaf.kind.__name__ for leaf in opaque))

    def object_types(self) -> list[str]:
        """Of an output's leaves that may hide tensors, which would stay those of the first call."""
        kinds = (leaf.kind for leaf in self.leaves if isinstance(leaf, Constant))
        return list(dict.fromkeys(kind.__name__ for kind in kinds if not issubclass(kind, _PLAIN)))

    def to_json(self) -> dict[str, Any]:
        return {"structure": treespec_dumps(self.structure), "leaves": [*map(_dumped, self.leaves)]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Signature":
        return cls(treespec_loads(data["structure"]), tuple(map(_loaded, data["leaves"])))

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


def _dumped(leaf: TensorSlot | Constant) -> dict[str, Any]:
    if isinstance(leaf, TensorSlot):
        dtype = str(leaf.dtype).removeprefix("torch.")
        return {"dtype": dtype, "shape": list(leaf.shape), "device": str(leaf.device)}
    if leaf.kind is torch.Generator:
        return {"generator": True}
    if leaf.kind not in (NoneType, bool, int, float, str):
        raise TypeError(f"an argument of type {leaf.kind.__name__} cannot be written down")
    return {"value": leaf.value}


def _loaded(data: dict[str, Any]) -> TensorSlot | Constant:
    if "dtype" in data:
        shape, device = torch.Size(data["shape"]), torch.device(data["device"])
        return TensorSlot(getattr(torch, data["dtype"]), shape, device)
    return _abstract(torch.Generator() if "generator" in data else data["value"])


class _NoGenerator:
    """Pipelines pass `vae.decode` a new generator that it ignores. Drawing from this one raises."""

    def __repr__(self) -> str:
        return "a generator"


_NO_GENERATOR = _NoGenerator()
