"""What a backend did to a target, and hence which later changes to the model reach its code."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import nn

from ..contract.backend import ALL_CHANGES, FOLLOWED_BY_DYNAMO, ChangeKind, Target, attribute_of
from .snapshot import CALL_ATTRIBUTES, CacheState
from .torch_private import child_modules, forward_hooks, is_traced_from, own_tensors


@dataclass(frozen=True)
class Policy:
    follows: frozenset[ChangeKind] = ALL_CHANGES
    by_retracing: frozenset[ChangeKind] = ALL_CHANGES
    """The kinds of change that take effect once Dynamo has traced the model again."""
    on_change: Sequence[Callable[[], None]] = ()
    cache_state: CacheState = field(default_factory=dict)
    locks: Sequence[AbstractContextManager[object]] = ()

    def __and__(self, other: Self) -> "Policy":
        return Policy(
            self.follows & other.follows,
            self.by_retracing & other.by_retracing,
            (*self.on_change, *other.on_change),
            {**self.cache_state, **other.cache_state},
            (*self.locks, *other.locks),
        )


class Edits:
    """Create it before the backend starts. It keeps no weight alive."""

    def __init__(self, target: Target) -> None:
        self._target, self._before = target, _identities(target.module)
        self._edited: dict[str, set[object]] = {}

    def read(self, module: nn.Module) -> Self:
        """Call it once the backend is done, with the module that the pipeline now holds."""
        target, self._module = self._target, module
        self._entry = attribute_of(module, target.method)
        for path, now in _identities(module).items():
            changed = {name for name, _ in now.items() ^ self._before.get(path, {}).items()}
            if not path:  # putting the method's own code back there is no edit
                is_same = module is target.module and getattr(module, self._entry) == target.forward
                changed = changed - {self._entry} if is_same else changed | {self._entry}
            if changed:
                self._edited[path] = changed
        return self

    def __bool__(self) -> bool:
        return bool(self._edited)

    @property
    def regions(self) -> list[str]:
        """The outermost layers whose `forward` was replaced."""
        found: list[str] = []
        for path, names in self._edited.items():
            if path and names & {"forward", "_old_forward"} and not _is_within(path, found):
                found.append(path)
        return found

    @property
    def stays_in_regions(self) -> bool:
        regions = self.regions
        return all(_is_within(path, regions) for path in self._edited)

    @property
    def policy(self) -> Policy:
        target = self._target
        if not self:
            return Policy(on_change=target.on_change)
        is_only_traced = all(
            name in (self._entry, *CALL_ATTRIBUTES) and is_traced_from(layer, vars(layer).get(name))
            for path, names in self._edited.items()
            for layer in [self._module.get_submodule(path)]
            for name in map(str, names)
        )
        follows = frozenset(target.follows) | (FOLLOWED_BY_DYNAMO if is_only_traced else set())
        by_retracing = ALL_CHANGES if target.is_traced or is_only_traced else follows
        locks = () if target.lock is None else (target.lock,)
        return Policy(follows, by_retracing, target.on_change, locks=locks)

    @property
    def cache_policy(self) -> Policy:
        """A cache runs the live model, and the attributes that it has added are its own state."""
        policy, state = self.policy, {}
        for path, names in self._edited.items():
            layer, before = self._module.get_submodule(path), self._before.get(path, {})
            added = {name for name in vars(layer) if name in names and name not in before}
            state[layer] = added - {self._entry, *CALL_ATTRIBUTES}
        if self and not self._target.follows:
            follows = ALL_CHANGES - {"gradients"}  # a skipped step has none
            policy = replace(policy, follows=follows, by_retracing=follows)
        return replace(policy, cache_state=state)


def _identities(module: nn.Module) -> dict[str, dict[object, int]]:
    def own(layer: nn.Module) -> dict[object, int]:
        tables: list[dict[Any, Any]] = [vars(layer), child_modules(layer), {type: type(layer)}]
        tables += [*own_tensors(layer), *forward_hooks(layer)]
        return {name: id(value) for table in tables for name, value in table.items()}

    return {path: own(layer) for path, layer in module.named_modules()}


def _is_within(path: str, regions: Iterable[str]) -> bool:
    return any(f"{path}.".startswith(f"{region}.") for region in regions)
