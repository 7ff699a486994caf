"""The log of all that `optimize` does to a pipeline, and the undoing of it.

First each stage changes what it likes: it replaces a method, a layer or a class, adds hooks, or
lays weights out anew. `recording` compares the pipeline before and after it to find out what.
Then each target's method gets our wrappers through `assign`. A call meets them in this order:

1. under an export, the check of its shapes;
2. a cache that answers whole calls, and the check of a recipe's steps;
3. the lock that makes calls take turns, and the guard against later changes;
4. the stages' global settings, and within those the compiled code.

Blocks that were compiled on their own may get guards too. Last, each module is marked with an
`Applied` that holds its part of this log, and a deep copy of it is refused.

The log holds replaced weights weakly, so a stage can free them, and then cannot be undone.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from types import MethodType
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.jit import ScriptModule

from ..errors import Unsupported
from .tensors import weights_in
from .weight_changes import Layout, WeightChanges

ABSENT: Any = object()
_CLASS = "__class__"
_NOTHING: dict[Any, Any] = {}
"""Most of torch's tables are empty, and share this as their copy."""
_TORCHS_TABLES = [k for k, v in vars(nn.Module()).items() if isinstance(v, dict | set)]
_HELPER_DEPTH = 4
"""Enough to reach the functions that a layer's registry of diffusers' hooks chains together."""

T = TypeVar("T")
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

    @property
    def path(self) -> str:
        return f"{self.place}.{self.key}".lstrip(".")


class Patches:
    def __init__(self) -> None:
        self.log: list[Patch] = []
        self._moved: list[tuple[_Weak, Layout]] = []
        self._lost: list[tuple[_Weak, str]] = []
        """Layers and weights whose original values are gone, with a name for each."""
        self._last_steps: list[tuple[_Weak | None, Callable[[], None]]] = []
        """Each with its module, or with None for the pipeline."""

    def on_undo(self, module: nn.Module, step: Callable[[], None]) -> None:
        """For a change that was not logged. The step comes after all else is undone."""
        self._last_steps.append((_Weak(module), step))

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
        own, named, kind = _read("", None, pipeline), list(_layers_of(pipeline)), type(pipeline)
        weights = WeightChanges(named)
        layers = weakref.WeakKeyDictionary({m: _read(path, _Weak(m), m) for path, m in named})
        del named  # or no layer could be freed
        try:
            yield found
        finally:
            tables = [*own, *(each for layer in layers.values() for each in layer)]
            found += [patch for t in tables if t.table or t.held for patch in t.patches()]
            self.log += found
            if type(pipeline) is not kind:
                self._last_steps.append((None, partial(setattr, pipeline, _CLASS, kind)))
            self._moved += [(_Weak(tensor), layout) for tensor, layout in weights.moved()]
            self._lost += [(_Weak(tensor), name) for name, tensor in weights.overwritten().items()]

    def split_off(self, module: nn.Module) -> "Patches":
        """Take out what concerns one module, or the one that it has replaced."""
        both = module, self.original_of(module)
        own = {id(part) for each in both for part in (*each.modules(), *weights_in(each))}
        taken = Patches()
        taken.log, self.log = _parted(self.log, lambda p: bool({id(p.layer), id(p.old)} & own))
        taken._moved, self._moved = _parted(self._moved, lambda each: id(each[0]()) in own)
        taken._lost, self._lost = _parted(self._lost, lambda each: id(each[0]()) in own)
        taken._last_steps, self._last_steps = _parted(
            self._last_steps, lambda each: bool(each[0] and id(each[0]()) in own)
        )
        return taken

    def take_over(self, rest: "Patches") -> None:
        self.log, self._moved = rest.log + self.log, rest._moved + self._moved
        self._lost += rest._lost
        self._last_steps += rest._last_steps
        rest.log, rest._moved, rest._lost, rest._last_steps = [], [], [], []

    def let_go_of_replaced_weights(self, module: nn.Module) -> None:
        """Someone may still hold them, but no later write to the model would reach them."""
        present = set(map(id, weights_in(module)))
        for patch in (each for each in self.log if _holds_weights(each.old)):
            weights = weights_in(patch.old) if isinstance(patch.old, nn.Module) else [patch.old]
            if any(isinstance(w, nn.Parameter) and id(w) not in present for w in weights):
                self._lost.append((_Weak(module), patch.path))

    def original_of(self, module: nn.Module) -> nn.Module:
        """The one that a stage has replaced by it, if any."""
        for patch in reversed(self.log):
            module = (
                patch.old if patch.new is module and isinstance(patch.old, nn.Module) else module
            )
        return module

    def undoing(self) -> Callable[[], None]:
        """A function that undoes it all. If none can, this raises `Unsupported`."""
        for name in [name for _, name in self._lost] + [p.path for p in self.log if p.is_freed]:
            raise Unsupported(
                f"the original weights of {name} were freed or overwritten; load the model again"
            )
        plan = _Plan(self.log)

        def undo() -> None:
            plan.carry_out()
            for held, layout in reversed(self._moved):
                if (weight := held()) is not None:
                    layout.apply_to(weight)
            for _, step in self._last_steps:
                step()
            self.log, self._moved, self._last_steps = [], [], []

        return undo


class _Plan:
    """Works on copies of the tables, so that a refusal half-way leaves them alone."""

    def __init__(self, log: Sequence[Patch]) -> None:
        self._tables: dict[int, tuple[Table, Any]] = {}
        self._classes: dict[nn.Module, type] = {}
        self._logged = {id(each) for patch in log for each in (patch.old, patch.new)}
        for patch in reversed(log):
            if patch.key == _CLASS and patch.layer is not None:
                self._classes[patch.layer] = patch.old
            elif isinstance(patch.table, dict):
                self._revert(patch, self._copy_of(patch.table))
            else:
                self._tables[id(patch.table)] = patch.table, patch.old

    def carry_out(self) -> None:
        for layer, kind in self._classes.items():
            layer.__class__ = kind
        for table, entries in self._tables.values():
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(entries)

    def _revert(self, patch: Patch, entries: dict[Any, Any]) -> None:
        now = entries.get(patch.key, ABSENT)
        if now is not patch.new:
            if inspect.isroutine(patch.new) or patch.key == "forward":
                return self._revert_moved_function(patch, now)
            if patch.old is not ABSENT:
                return None  # the user's later choice stays
        if patch.old is ABSENT:
            entries.pop(patch.key, None)
        else:
            entries[patch.key] = patch.old
        return None

    def _revert_moved_function(self, patch: Patch, in_its_place: Any) -> None:
        """Offloading and diffusers' hooks move a `forward` around as they come and go."""
        layer = patch.layer
        own = getattr(type(layer), str(patch.key), None)
        readings = _read("", None, layer) if layer is not None else []
        tables = [self._copy_of(each.table) for each in readings if isinstance(each.table, dict)]
        places = [(t, key) for t in tables for key, value in t.items() if value is patch.new]
        for table, key in places if own or patch.old is not ABSENT else ():
            table[key] = MethodType(own, layer) if own and patch.old is ABSENT else patch.old
        # Removing a hook leaves the bound method behind.
        is_known = id(in_its_place) in self._logged or getattr(in_its_place, "__func__", 0) is own
        if callable(in_its_place) and not (places or is_known):
            raise Unsupported(
                f"{patch.path} was replaced or hooked after optimize; undo that first"
            )

    def _copy_of(self, table: Any) -> dict[Any, Any]:
        entries: dict[Any, Any] = self._tables.setdefault(id(table), (table, dict(table)))[1]
        return entries


def _parted(items: list[T], is_first: Callable[[T], bool]) -> tuple[list[T], list[T]]:
    return [*filter(is_first, items)], [*filterfalse(is_first, items)]


class _Reading(NamedTuple):
    """A table, and what it held."""

    place: str
    owner: _Weak | None
    is_own: bool
    table: Table
    held: dict[Any, Any]

    def patches(self) -> Iterator[Patch]:
        before, table = self.held, self.table
        now = table if isinstance(table, dict) else {None: list(table)}
        if _CLASS in before and self.owner:
            now = now | {_CLASS: type(self.owner())}
        for key in before | now:
            old, new = before.get(key, ABSENT), now.get(key, ABSENT)
            if isinstance(table, dict):
                is_same = old is None if new is None else _value(old) is new  # a freed one is None
            else:
                is_same = [*map(id, old)] == [*map(id, new)]
            if not is_same:
                yield Patch(self.place, self.owner, self.is_own, table, key, old, _held(new))


def _read(place: str, owner: _Weak | None, holder: Any) -> list[_Reading]:
    attributes = vars(holder)
    own = [attributes, *(attributes[name] for name in _TORCHS_TABLES if name in attributes)]
    helpers = (v for k, v in attributes.items() if k not in _TORCHS_TABLES)
    tables = [(each, True) for each in own]
    tables += [(each, False) for helper in helpers for each in _tables_in(helper, _HELPER_DEPTH)]
    readings = [_Reading(place, owner, is_own, each, _entries(each)) for each, is_own in tables]
    if owner:
        readings[0].held[_CLASS] = type(holder)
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
    return {key: _held(value) for key, value in table.items()} if table else _NOTHING


def _held(value: Any) -> Any:
    is_weak = isinstance(value, nn.Module | Tensor) and _holds_weights(value)
    return _Weak(value) if is_weak else value


def _holds_weights(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return next(value.named_parameters(), None) is not None
    return isinstance(value, nn.Parameter) and not value.is_meta


def _value(held: Any) -> Any:
    return held() if isinstance(held, _Weak) else held


def _layers_of(pipeline: Any) -> Iterator[tuple[str, nn.Module]]:
    for name, component in vars(pipeline).items():
        if isinstance(component, nn.Module):
            layers = component.named_modules(prefix=name)
            # TorchScript keeps a layer's tables in C++, and no stage is given one.
            yield from (each for each in layers if not isinstance(each[1], ScriptModule))
