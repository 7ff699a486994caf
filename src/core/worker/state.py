"""What a pipeline keeps between calls in the arguments that it passes, such as a KV cache."""

import copy
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import Tensor

from ..contract.backend import Call
from ..models.tensors import copied


def held_in(inputs: Call) -> dict[str, Any]:
    """The leaves of the arguments by their paths, down through the attributes of any object."""
    leaves: dict[str, Any] = {}
    waiting: list[tuple[str, Any]] = [("", {**dict(enumerate(inputs.args)), **inputs.kwargs})]
    opened: dict[int, Any] = {}  # holds each, so that no other gets its id
    while waiting:
        path, value = waiting.pop()
        if (contents := _contents(value)) is None:
            leaves[path] = value
        elif id(value) not in opened:
            opened[id(value)] = value
            waiting += ((f"{path}.{key}", each) for key, each in contents.items())
    return leaves


def copied_with_state(inputs: Call) -> Call:
    """For an extra call, which must leave nothing behind for the pipeline's own."""
    leaves = list(held_in(inputs).values())
    return copy.deepcopy(inputs, dict(zip(map(id, leaves), copied(leaves), strict=True)))


def _contents(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Tensor | ModuleType) or callable(value):
        return None
    attributes = object.__getstate__(value)  # with those in slots, as a second table
    if attributes is None:
        return {} if hasattr(value, "__dict__") or hasattr(value, "__slots__") else None
    return _contents(attributes)
