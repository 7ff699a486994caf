"""The log of all that `optimize` does to a pipeline, and the undoing of it.

First each stage changes what it likes: it replaces a `forward`, a layer or a class, adds hooks, or
lays weights out anew. `recording` compares the pipeline before and after it to find out what.
Then each target's method gets our wrappers through `assign`. A call meets them in this order:

1. under an export, the check of its shapes;
2. a cache that answers whole calls, and the check of a recipe's steps;
3. the lock that makes calls take turns, and the guard against later changes;
4. the stages' global settings, and within those the compiled code.

Blocks that were compiled on their own may get guards too. Last, the module is marked with the
`Applied` that holds this log, and a deep copy of it is refused.

The log keeps no weight alive, so a stage that frees one cannot be undone.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..errors import Unsupported
from .tensors import weights_in
from .weight_changes import Layout, WeightChanges

ABSENT: Any = object()
_CLASS = "__class__"
# Offloading moves a module's `forward` from one of these names to the other.
_OTHER_NAME = {"forward": "_old_forward", "_old_forward": "forward"}
_TORCHS_TABLES = [k for k, v in vars(nn.Module()).items() if isinstance(v, dict | set)]
_HELPER_DEPTH = 4
"""Enough to reach the functions that a layer's registry of diffusers' hooks chains together."""

Table = dict[Any, Any] | list[Any] | set[Any]


class _Weak(weakref.ref[Any]):
    """Told apart from a model's own weak references by its class."""


@dataclass(frozen=True)
class Patch:
    """One entry of a table that was added, replaced or removed. A list or set counts as one."""

    place: str
    owner: _Weak | None
    """The layer. None for the pipeline."""
    is_own: bool
    """False for a table of a helper, such as an attention processor."""
    table: Table
    key: Any
    _old: Any
    _new: Any

    @property
    def layer(self) -> nn.Module | None:
        return self.owner() if self.owner else None

    @property
    def old(self) -> Any:
        return _value(self._old)

    @property
    def new(self) -> Any:
        return _value(self._new)

    @property
    def is_freed(self) -> bool:
        return isinstance(self._old, _Weak) and self._old() is None


class Patches:
    def __init__(self) -> None:
        self.log: list[Patch] = []
        self._moved: list[tuple[_Weak, Layout]] = []
        self._lost: list[tuple[_Weak, str]] = []

    def assign(self, name: str, module: nn.Module, attribute: str, value: Any) -> None:
        # Not `setattr`, which torch.compile's wrapper would pass on to the module within.
        table = vars(module)
        old = table.get(attribute, ABSENT)
        self.log.append(Patch(name, _Weak(module), True, table, attribute, old, value))
        table[attribute] = value

    @contextmanager
    def recording(self, pipeline: Any) -> Iterator[list[Patch]]:
        """Log what the block changes, even if it raises. The list gets its patches at the end."""
        found: list[Patch] = []
        own = _read("", None, pipeline)
        layers = weakref.WeakKeyDictionary(
            {layer: _read(path, _Weak(layer), layer) for path, layer in _layers_of(pipeline)}
        )
        weights = WeightChanges(_layers_of(pipeline))
        try:
            yield found
        finally:
            tables = [*own, *(each for layer in layers.values() for each in layer)]
            found += [patch for table in tables for patch in table.patches()]
            self.log += found
            self._moved += [(_Weak(tensor), layout) for tensor, layout in weights.moved()]
            self._lost += [(_Weak(tensor), name) for name, tensor in weights.overwritten().items()]

    def original_of(self, module: nn.Module) -> nn.Module:
        """The one that a stage has replaced by it, if any."""
        for patch in reversed(self.log):
            module = patch.old if patch.new is module and patch.old is not ABSENT else module
        return module

    def undoing(self, within: nn.Module | None = None) -> Callable[[], None]:
        """A function that undoes all, or only what concerns one module of the original pipeline.

        Raises `Unsupported` if that cannot be done, while nothing has been changed yet.
        """
        parts = None if within is None else {*within.modules(), *weights_in(within)}

        def is_wanted(*candidates: Any) -> bool:
            held = (each for each in candidates if isinstance(each, nn.Module | Tensor))
            return parts is None or any(each in parts for each in held)

        patches = [each for each in self.log if is_wanted(each.layer, each.old)]
        lost = [name for weight, name in self._lost if is_wanted(weight())]
        lost += [_path(each.place, each.key) for each in patches if each.is_freed]
        if lost:
            raise Unsupported(
                f"the original weights of {lost[0]} were freed or overwritten; load the model again"
            )
        plan = _Plan()
        for patch in reversed(patches):
            plan.revert(patch)

        def undo() -> None:
            plan.carry_out()
            for held, layout in reversed(self._moved):
                if (weight := held()) is not None and is_wanted(weight):
                    layout.apply_to(weight)
            undone = set(map(id, patches))
            self.log = [each for each in self.log if id(each) not in undone]

        return undo


class _Plan:
    """Works on copies of the tables, so that a refusal half-way leaves them alone."""

    def __init__(self) -> None:
        self._tables: dict[int, tuple[Table, Any]] = {}
        self._classes: dict[nn.Module, type] = {}

    def revert(self, patch: Patch) -> None:
        if patch.key == _CLASS and patch.layer is not None:
            self._classes[patch.layer] = patch.old
        elif isinstance(patch.table, dict):
            _, entries = self._tables.setdefault(id(patch.table), (patch.table, dict(patch.table)))
            _revert_entry(patch, entries)
        else:
            self._tables[id(patch.table)] = patch.table, patch.old

    def carry_out(self) -> None:
        for layer, kind in self._classes.items():
            layer.__class__ = kind
        for table, entries in self._tables.values():
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(entries)


def _revert_entry(patch: Patch, entries: dict[Any, Any]) -> None:
    key, old, now = patch.key, patch.old, entries.get(patch.key, ABSENT)
    if now is not patch.new and entries.get(_OTHER_NAME.get(key)) is patch.new:
        key = _OTHER_NAME[key]
        if old is ABSENT:
            old = type(patch.layer).forward.__get__(patch.layer)  # type: ignore[union-attr]
    elif now is not patch.new and callable(now) and now != old and not _is_own_method(patch, now):
        raise Unsupported(
            f"{_path(patch.place, key)} was replaced or hooked after optimize; undo that first"
        )
    elif now is not patch.new and old is not ABSENT:
        return  # the user's later choice stays
    if old is ABSENT:
        entries.pop(key, None)
    else:
        entries[key] = old


def _is_own_method(patch: Patch, function: Any) -> bool:
    """Removing a hook leaves the bound method behind."""
    own = getattr(type(patch.layer), str(patch.key), ABSENT)
    return getattr(function, "__func__", None) is own


class _Reading(NamedTuple):
    """A table, and what it held."""

    place: str
    owner: _Weak | None
    is_own: bool
    table: Table
    held: dict[Any, Any]

    def patches(self) -> Iterator[Patch]:
        now = _entries(self.table)
        if _CLASS in self.held and self.owner:
            now[_CLASS] = type(self.owner())
        for key in self.held | now:
            old, new = self.held.get(key, ABSENT), now.get(key, ABSENT)
            is_whole = not isinstance(self.table, dict)
            if [*map(id, old)] != [*map(id, new)] if is_whole else _value(old) is not _value(new):
                yield Patch(self.place, self.owner, self.is_own, self.table, key, old, new)


def _read(place: str, owner: _Weak | None, holder: Any) -> list[_Reading]:
    attributes = vars(holder)
    own = [attributes, *(attributes[name] for name in _TORCHS_TABLES if name in attributes)]
    helpers = (v for k, v in attributes.items() if k not in _TORCHS_TABLES)
    tables = [(each, True) for each in own]
    tables += [(each, False) for helper in helpers for each in _tables_in(helper, _HELPER_DEPTH)]
    readings = [_Reading(place, owner, is_own, each, _entries(each)) for each, is_own in tables]
    readings[0].held.update({_CLASS: type(holder)} if owner else {})
    return readings


def _tables_in(helper: Any, depth: int) -> Iterator[Table]:
    """Not of every object: a tokenizer's are vast, and no stage's concern."""
    kind = type(helper)
    is_helper = kind.__module__.startswith("diffusers") or hasattr(kind, "_attention_backend")
    table = getattr(helper, "__dict__", None) if is_helper else helper
    if depth and isinstance(table, dict | list | set) and not isinstance(helper, nn.Module):
        yield table
        for item in table.values() if isinstance(table, dict) else table:
            yield from _tables_in(item, depth - 1)


def _entries(table: Table) -> dict[Any, Any]:
    if not isinstance(table, dict):
        return {None: list(table)}
    return {key: _Weak(value) if _holds_weights(value) else value for key, value in table.items()}


def _holds_weights(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return next(value.named_parameters(), None) is not None
    return isinstance(value, nn.Parameter) and not value.is_meta


def _value(held: Any) -> Any:
    return held() if isinstance(held, _Weak) else held


def _layers_of(pipeline: Any) -> Iterator[tuple[str, nn.Module]]:
    for name, component in vars(pipeline).items():
        if isinstance(component, nn.Module):
            yield from component.named_modules(prefix=name)


def _path(place: str, key: Any) -> str:
    return f"{place}.{key}".lstrip(".")
