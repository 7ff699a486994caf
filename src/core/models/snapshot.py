"""What a model is made of, to compare with its later self or with another of its configuration.

Finding that nothing has changed takes well under a millisecond.
"""

from collections.abc import Collection, Iterator, Mapping
from copy import copy
from typing import Any, Self

from torch import Tensor, nn

from ..contract.backend import ChangeKind
from .adapters import is_adapter, is_idle_adapter, is_merged_adapter, without_adapter
from .layer_state import Change, LayerState, Tables
from .torch_private import child_modules, write_counts

CacheState = Mapping[nn.Module, Collection[str]]
"""By layer, the attributes in which a cache keeps its state. They are no part of the model."""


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
        self._layers: dict[str, LayerState] = {}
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
        """Those that are fused into their weights. With `hide_adapters_in`, also those in these
        layers, and idle ones elsewhere."""
        return self._adapters

    def retaken(self) -> Self:
        """Itself if nothing has moved. Only the layers that have are read again."""
        new = copy(self)
        if self._tables.have_changed() or [*map(type, self._modules)] != self._types:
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
        self._adapters: dict[str, nn.Module] = {}
        watched_adapters: list[LayerState] = []
        adapters_children: list[Any] = []
        seen: set[nn.Module] = set()
        waiting = [("", self._module)]
        while waiting:
            path, module = waiting.pop()
            if path and is_adapter(module):
                if is_within(path, self._hide_adapters_in):
                    adapters_children.append(child_modules(module))
                    self._adapters[path], module = module, without_adapter(module)
                elif self._runs_only_its_base(module):
                    watched_adapters.append(LayerState(path, module, (), ()))  # it may stop that
                    self._adapters[path], module = module, without_adapter(module)
            layer = known.get(path)
            if not (layer and layer.module is module and layer.is_current()):
                state = self._cache_state.get(module, ())
                layer = LayerState(path, module, () if path else self._outside, state)
            self._layers[path] = layer
            waiting += () if module in seen else reversed(layer.children)
            seen.add(module)
        layers = [*self._layers.values(), *watched_adapters]
        self._tables = Tables.joined(
            [Tables.of(adapters_children), *(layer.tables for layer in layers)]
        )
        self._modules = [layer.module for layer in layers]
        self._types = [layer.type for layer in layers]
        self._tensors = [each for layer in self._layers.values() for each in layer.tensors]
        self._plain = [tensor for _, tensor, _ in self._tensors]

    def _runs_only_its_base(self, adapter: nn.Module) -> bool:
        is_idle = bool(self._hide_adapters_in) and is_idle_adapter(adapter)
        return is_idle or is_merged_adapter(adapter)

    def _read_marks(self) -> tuple[list[int], list[int]]:
        return [*map(Tensor.data_ptr, self._plain)], write_counts(self._plain)

    def _tensor_states(self) -> dict[str, tuple[Tensor, bool, int, int]]:
        states = zip(self._tensors, self._marks[0], self._marks[1], strict=True)
        return {
            name: (tensor, is_weight, address, version)
            for (name, tensor, is_weight), address, version in states
        }


def is_within(path: str, layers: Collection[str]) -> bool:
    """Whether it is one of those layers, or lies below one. All are dotted paths."""
    return path in layers or (bool(path) and is_within(path.rpartition(".")[0], layers))


def _replacement(before: LayerState | None, now: LayerState | None) -> str:
    if now and is_adapter(now.module):
        return "a LoRA or other adapter was loaded, or is no longer fused into the weights"
    if before and is_adapter(before.module):
        return "a LoRA or other adapter was unloaded, or fused into the weights"
    if before and now:
        return f"a {before.type.__name__} was replaced by a {now.type.__name__}"
    layer = before or now
    assert layer
    return f"a {layer.type.__name__} was {'added' if now else 'removed'}"


def _at(path: str) -> str:
    return f" (at {path})" if path else ""
