"""One layer of a snapshot: its settings, methods, hooks and tensors, and what changed in them."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, filterfalse
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ..contract.backend import ChangeKind
from ..errors import Unsupported
from .adapters import is_adapter, tensor_scales
from .capture import is_observer
from .torch_private import child_modules, forward_hooks, own_tensors, plain_tensors

CALL_ATTRIBUTES = ("forward", "_old_forward", "_compiled_call_impl")
"""What a layer runs when it is called, if it has any of these as its own."""

_TRAINING = ("training", "gradient_checkpointing", "_gradient_checkpointing_func")
_NO_SETTINGS = {
    *(vars(nn.Module()).keys() - {"training"}),
    # These hooks show as a replaced `forward`.
    *("_diffusers_hook", "_hf_hook", "to", "cuda"),
    # Loading, saving and `optimize` keep notes in these.
    *(
        "peft_config",
        "_hf_peft_config_loaded",
        "_prepare_lora_hotswap_kwargs",
        "_is_hf_initialized",
    ),
    *("lora_scale", "_safe_fusing", "_diffusers_version", "_class_name", "_use_default_values"),
    *("_name_or_path", "architectures", "transformers_version", "_bench_backend", "__deepcopy__"),
}
_DEPTH = 6
_HELPER_DEPTH = 2
_LONGEST_SHOWN = 40
_ABSENT = object()


class Change(NamedTuple):
    kind: ChangeKind
    text: str
    tensor: str = ""
    is_of_adapter: bool = False
    path: str = ""
    """Of the layer, unless the change is to a tensor."""
    is_around_forward: bool = False
    """It is a hook, or a replaced `forward`."""


class Tables(NamedTuple):
    """Live containers, and what they held. Most are empty, and those need no copy."""

    live: list[Any]
    copies: list[Any]
    empty: list[Any]

    @classmethod
    def of(cls, tables: list[Any]) -> Self:
        live = [*filter(None, tables)]
        return cls(live, [*map(_copy_of, live)], [*filterfalse(None, tables)])

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(*([*chain.from_iterable(each)] for each in zip(*parts, strict=True)))

    def have_changed(self) -> bool:
        return any(self.empty) or not _equal(self.copies, self.live)


class LayerState:
    """One module, and the paths of its children."""

    def __init__(
        self, path: str, module: nn.Module, outside: Collection[str], cache_state: Collection[str]
    ) -> None:
        self.path, self.module, self.type = path, module, type(module)
        hooks = [] if outside else forward_hooks(module)
        self._live: list[Any] = [vars(module), *own_tensors(module), *hooks]
        self.children = [*self._children_of(path, module)]
        self.tensors: list[tuple[str, Tensor, bool]] = []
        self._hooks = [tuple(table.values()) for table in hooks]
        self._settings: dict[str, Any] = {}
        self._methods: dict[str, Any] = {}
        self._scales = {f"scaling.{adapter}" for adapter in tensor_scales(module)}
        for name, weight in (item for table in own_tensors(module) for item in table.items()):
            if weight is not None:
                self._add_tensor(name, weight, is_weight=True)
        for name, value in vars(module).items():
            if name in _NO_SETTINGS or name in outside or name in cache_state:
                continue
            if name in CALL_ATTRIBUTES or callable(getattr(self.type, name, None)):
                self._add_method(name, value)
            else:
                self._add_setting(name, value, _DEPTH)
        self.tables = Tables.of(self._live)

    def is_current(self) -> bool:
        return type(self.module) is self.type and not self.tables.have_changed()

    def is_same_as(self, other: Self, is_same_model: bool) -> bool:
        """A stage's class, such as the 8-bit linear layer, says which one it `stands_for`."""
        if is_same_model:
            return (self.module, self.type) == (other.module, other.type)
        return self.type is vars(other.type).get("stands_for", other.type)

    def changes_to(self, new: Self, is_same_model: bool) -> Iterator[Change]:
        if self._hooks != new._hooks:
            yield Change("hooks", "a hook was added or removed", is_around_forward=True)
        for name, _, _ in _differences(self._methods, new._methods):
            is_call = name in CALL_ATTRIBUTES
            cause = ", as by a hook for offloading or caching" if is_call else ""
            yield Change(
                "hooks", f"the method {name} was replaced{cause}", is_around_forward=is_call
            )
        for name, before, now in _differences(self._settings, new._settings):
            if not (is_same_model or new._is_built_in(name, before)):
                continue
            text = f"{name} was {_shown(before)}, and is now {_shown(now)}"
            if name in _TRAINING:
                yield Change("training", text)
            elif is_adapter(self.module):
                yield Change("settings", f"the LoRA's or adapter's {text}", is_of_adapter=True)
            else:
                yield Change("settings", text)

    def _children_of(self, path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        """Most of an adapter's modules are mere tables, which would double the time of a check."""
        self._live.append(children := child_modules(module))
        for name, child in children.items():
            place = f"{path}.{name}" if path else name
            if is_adapter(module) and type(child) is nn.ParameterDict and not child:
                self._live += own_tensors(child)
            elif is_adapter(module) and type(child) is nn.ModuleDict:
                yield from self._children_of(place, child)
            elif child is not None:
                yield place, child

    def _is_built_in(self, name: str, in_reference: Any) -> bool:
        """A parameter, or a plain value that the constructor sets. Instances differ in the rest."""
        is_plain = isinstance(in_reference, int | float | str | tuple | type)
        return name in own_tensors(self.module)[0] or (is_plain and not name.startswith("_"))

    def _add_method(self, name: str, method: Any) -> None:
        while is_observer(method):
            method = method.__wrapped__
        # Removing a hook leaves the bound method behind.
        is_own = getattr(method, "__func__", _ABSENT) is getattr(self.type, name, None)
        if method is not None and not (is_own and method.__self__ is self.module):
            self._methods[name] = method

    def _add_tensor(self, name: str, tensor: Tensor, is_weight: bool) -> None:
        self._settings[name] = Tensor
        for suffix, plain in plain_tensors(tensor).items():
            if plain.layout == torch.strided:
                self.tensors.append((f"{self.path}.{name}{suffix}".lstrip("."), plain, is_weight))

    def _add_setting(self, name: str, value: Any, depth: int) -> None:
        if value is None:  # switching a feature off leaves None where nothing was
            return None
        if isinstance(value, Tensor):
            return self._add_tensor(name, value, is_weight=name in self._scales)
        container = _container_of(value, depth) if depth else None
        self._settings[name] = value if container is None else type(value)
        if isinstance(container, dict | list | set):
            self._live.append(container)
        if isinstance(container, set):
            self._settings[name] = frozenset(container)
        elif container is not None:
            for key, item in container.items() if isinstance(container, dict) else enumerate(value):
                if key not in _NO_SETTINGS:
                    self._add_setting(f"{name}.{key}", item, depth - 1)
        return None


class _Identical:
    """For a tensor of one value, which would otherwise equal any number with that value."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __eq__(self, other: object) -> bool:
        return other is self._tensor


def _copy_of(container: Any) -> Any:
    if not isinstance(container, dict):
        return container.copy()
    return {
        key: _Identical(value) if isinstance(value, Tensor) and value.numel() == 1 else value
        for key, value in container.items()
    }


def _container_of(value: Any, depth: int) -> Any:
    """Helpers, such as attention processors and configurations, hold settings too."""
    if isinstance(value, dict | list | set):
        return value
    if isinstance(value, tuple):
        return None if all(isinstance(item, int | float | str) for item in value) else value
    is_helper = depth > _DEPTH - _HELPER_DEPTH
    is_helper = is_helper and type(value).__module__ not in (
        "builtins",
        "functools",
        "logging",
        "abc",
    )
    is_helper = is_helper and not isinstance(value, nn.Module | type | str | int)
    return getattr(value, "__dict__", None) if is_helper else None


def _equal(first: Any, second: Any) -> bool:
    """Containers compare their items by identity first, so this is quick while it is true."""
    # Arrays have no single truth value, and a weight in 8 bits refuses to be read.
    with suppress(RuntimeError, ValueError, TypeError, Unsupported):
        return bool(first == second)
    return False


def _differences(before: dict[str, Any], now: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    for name in before | now:
        old, new = before.get(name, _ABSENT), now.get(name, _ABSENT)
        if not _equal([old], [new]):
            yield name, old, new


def _shown(value: Any) -> str:
    if value is _ABSENT:
        return "unset"
    return f"a {value.__name__}" if isinstance(value, type) else repr(value)[:_LONGEST_SHOWN]
