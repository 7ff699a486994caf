"""What a model is made of, to compare with its later self or with another of its configuration.

Finding that nothing has changed takes well under a millisecond.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ..contract.backend import ChangeKind
from ..errors import Unsupported
from .adapters import is_adapter, is_merged_adapter, tensor_scales, without_adapter
from .capture import is_observer
from .torch_private import child_modules, forward_hooks, own_tensors, plain_tensors, write_counts

CALL_ATTRIBUTES = ("forward", "_old_forward", "_compiled_call_impl")
"""What a layer runs when it is called, if it has any of these as its own."""

CacheState = Mapping[nn.Module, Collection[str]]
"""By layer, the attributes in which a cache keeps its state. They are no part of the model."""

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


class Snapshot:
    """`outside` names the attributes of `module` that run around compiled code, as its hooks do."""

    def __init__(
        self,
        module: nn.Module,
        outside: Collection[str] = (),
        cache_state: CacheState | None = None,
        hide_adapters_in: Collection[str] = (),
    ) -> None:
        self._hide_adapters_in = hide_adapters_in
        self._module, self._outside, self._cache_state = module, outside, cache_state or {}
        self._layers: dict[str, _Layer] = {}
        self._read_layers()
        self._marks = self._read_marks()

    @property
    def weights(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor, is_weight in self._tensors if is_weight}

    @property
    def layers(self) -> dict[str, nn.Module]:
        """By path, looking through `adapters`."""
        return {path: layer.module for path, layer in self._layers.items()}

    @property
    def adapters(self) -> dict[str, nn.Module]:
        """Those that are fused into their weights, or lie in the layers `hide_adapters_in`."""
        return {layer.path: layer.module for layer in self._adapters}

    def retaken(self) -> Self:
        """Itself if nothing has moved. Only the layers that have are read again."""
        new = copy(self)
        if not _equal(self._copies, self._live) or [*map(type, self._modules)] != self._types:
            new._read_layers()
        new._marks = new._read_marks()
        return self if new._layers is self._layers and new._marks == self._marks else new

    def differences_from(self, reference: Self) -> Iterator[Change]:
        """From another instance, in all that decides what it computes but its weights' values."""
        return reference._layer_changes(self, is_same_model=False)

    def changes_to(self, new: Self) -> Iterator[Change]:
        if new._layers is not self._layers:
            yield from self._layer_changes(new, is_same_model=True)
        earlier = self._tensor_states()
        for name, (tensor, is_weight, address, version) in new._tensor_states().items():
            old, _, old_address, old_version = earlier.get(name, (tensor, 0, address, version))
            if old is not tensor or old_address != address:
                kind: ChangeKind = "storage" if is_weight else "settings"
                yield Change(kind, f"{name} was moved, cast or replaced", name)
            elif old_version != version:
                yield Change(
                    "weights" if is_weight else "settings", f"{name} has other values", name
                )

    def _layer_changes(self, new: Self, is_same_model: bool) -> Iterator[Change]:
        for path in {**self._layers, **new._layers}:
            before, now = self._layers.get(path), new._layers.get(path)
            if before and now and before.is_same_as(now, is_same_model):
                changes = [*before.changes_to(now, is_same_model)] if now is not before else []
            else:
                is_of_adapter = any(is_adapter(each.module) for each in (before, now) if each)
                changes = [Change("layers", _replacement(before, now), is_of_adapter=is_of_adapter)]
            yield from (each._replace(text=each.text + _at(path), path=path) for each in changes)

    def _read_layers(self) -> None:
        known, self._layers = self._layers, {}
        self._adapters: list[_Layer] = []
        seen: set[nn.Module] = set()
        waiting = [("", self._module)]
        while waiting:
            path, module = waiting.pop()
            is_hidden = is_adapter(module) and is_within(path, self._hide_adapters_in)
            if path and (is_hidden or is_merged_adapter(module)):
                self._adapters.append(_Layer(path, module, (), ()))
                module = without_adapter(module)
            layer = known.get(path)
            if not (layer and layer.module is module and layer.is_current()):
                state = self._cache_state.get(module, ())
                layer = _Layer(path, module, () if path else self._outside, state)
            self._layers[path] = layer
            children = () if module in seen else reversed(child_modules(module).items())
            waiting += [(f"{path}.{k}".lstrip("."), v) for k, v in children if v is not None]
            seen.add(module)
        layers = [*self._layers.values(), *self._adapters]
        self._live = [table for layer in layers for table in layer.live]
        self._copies = [table for layer in layers for table in layer.copies]
        self._modules = [layer.module for layer in layers]
        self._types = [layer.type for layer in layers]
        self._tensors = [each for layer in self._layers.values() for each in layer.tensors]
        self._plain = [tensor for _, tensor, _ in self._tensors]

    def _read_marks(self) -> tuple[list[int], list[int]]:
        return [*map(Tensor.data_ptr, self._plain)], write_counts(self._plain)

    def _tensor_states(self) -> dict[str, tuple[Tensor, bool, int, int]]:
        states = zip(self._tensors, self._marks[0], self._marks[1], strict=True)
        return {
            name: (tensor, is_weight, address, version)
            for (name, tensor, is_weight), address, version in states
        }


class _Layer:
    """One module without its children. `live` are its own containers, to compare with `copies`."""

    def __init__(
        self, path: str, module: nn.Module, outside: Collection[str], cache_state: Collection[str]
    ) -> None:
        self.path, self.module, self.type = path, module, type(module)
        hooks = [] if outside else forward_hooks(module)
        self.live: list[Any] = [vars(module), child_modules(module), *own_tensors(module), *hooks]
        self.tensors: list[tuple[str, Tensor, bool]] = []
        self._hooks = [list(table.values()) for table in hooks]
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
        self.copies = [*map(_copy_of, self.live)]

    def is_current(self) -> bool:
        return type(self.module) is self.type and _equal(self.copies, self.live)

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
            self.live.append(container)
        if isinstance(container, set):
            self._settings[name] = frozenset(container)
        elif container is not None:
            for key, item in container.items() if isinstance(container, dict) else enumerate(value):
                if key not in _NO_SETTINGS:
                    self._add_setting(f"{name}.{key}", item, depth - 1)
        return None


def is_within(path: str, layers: Collection[str]) -> bool:
    """Whether it is one of those layers, or lies below one. All are dotted paths."""
    return path in layers or (bool(path) and is_within(path.rpartition(".")[0], layers))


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


def _replacement(before: _Layer | None, now: _Layer | None) -> str:
    if now and is_adapter(now.module):
        return "a LoRA or other adapter was loaded, or is no longer fused into the weights"
    if before and is_adapter(before.module):
        return "a LoRA or other adapter was unloaded, or fused into the weights"
    if before and now:
        return f"a {before.type.__name__} was replaced by a {now.type.__name__}"
    layer = before or now
    assert layer
    return f"a {layer.type.__name__} was {'added' if now else 'removed'}"


def _shown(value: Any) -> str:
    if value is _ABSENT:
        return "unset"
    return f"a {value.__name__}" if isinstance(value, type) else repr(value)[:_LONGEST_SHOWN]


def _at(path: str) -> str:
    return f" (at {path})" if path else ""
