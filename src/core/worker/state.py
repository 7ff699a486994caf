"""Whether a call leaves something in its arguments for later calls, as in a KV cache."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..contract.backend import Call
from ..models.torch_private import write_counts
from .distance import sketch
from .record import same

_SKETCH = 2**8


class ArgumentState:
    """Create it before the call. It copies nothing, since a cache may fill the card."""

    def __init__(self, inputs: Call) -> None:
        self._inputs = inputs
        self._leaves = [(leaf, _mark(leaf)) for leaf in _leaves_in(inputs)]

    def has_changed(self) -> bool:
        now = list(_leaves_in(self._inputs))
        return len(now) != len(self._leaves) or not all(
            new is old and (mark is None or same(mark, _mark(new)))
            for new, (old, mark) in zip(now, self._leaves, strict=True)
        )


def _leaves_in(tree: Any) -> Iterator[Any]:
    """Down through the attributes of any object but a model."""
    waiting = [tree]
    opened: dict[int, Any] = {}  # holds each, so that no other gets its id
    while waiting:
        if (contents := _contents(value := waiting.pop())) is None:
            yield value
        elif id(value) not in opened:
            opened[id(value)] = value
            waiting += contents


def _contents(value: Any) -> Iterable[Any] | None:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, tuple | list | set | deque):
        return value
    if isinstance(value, Tensor | ModuleType) or callable(value):
        return None
    attributes = object.__getstate__(value)  # unlike `vars`, with those in slots
    return None if attributes is None else _contents(attributes)


def _mark(leaf: Any) -> Any:
    """What a write in place changes."""
    if not isinstance(leaf, Tensor):
        return None
    if leaf.is_inference() and leaf.layout is torch.strided:
        return sketch(leaf, _SKETCH)
    return torch.tensor(write_counts([leaf]))
