"""What a backend did to a target, and hence which later changes to the model reach its code."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import nn

from ..contract.backend import ALL_CHANGES, FOLLOWED_BY_DYNAMO, ChangeKind, Target, attribute_of
from .layer_state import CALL_ATTRIBUTES
from .patches import ABSENT, Patch
from .snapshot import CacheState, is_within
from .torch_private import is_traced_from


@dataclass(frozen=True)
class Policy:
    follows: frozenset[ChangeKind] = ALL_CHANGES
    by_retracing: frozenset[ChangeKind] = ALL_CHANGES
    """The kinds of change that take effect once Dynamo has traced the model again."""
    on_change: Sequence[Callable[[], None]] = ()
    cache_state: CacheState = field(default_factory=dict)

    def __and__(self, other: Self) -> "Policy":
        return Policy(
            self.follows & other.follows,
            self.by_retracing & other.by_retracing,
            (*self.on_change, *other.on_change),
            {**self.cache_state, **other.cache_state},
        )


class Edits:
    """The patches that concern a target. `module` is what the pipeline now holds in its place."""

    def __init__(self, target: Target, module: nn.Module, patches: Iterable[Patch]) -> None:
        self._target, self._module = target, module
        self._entry = attribute_of(module, target.method)
        self._edited: dict[str, set[object]] = defaultdict(set)
        paths = {layer: path for path, layer in module.named_modules()}
        self._patches = [each for each in patches if each.is_own and each.layer in paths]
        new = [module] if module is not target.module else []
        new += [each.new for each in self._patches if isinstance(each.new, nn.Module)]
        for layer in (layer for each in new for layer in each.modules() if layer in paths):
            self._edited[paths[layer]].update(vars(layer))
        # Putting the method's own code back there is no edit.
        is_same = getattr(module, self._entry) == target.forward
        for patch in self._patches:
            if not (is_same and patch.layer is module and patch.key == self._entry):
                self._edited[paths[patch.layer]].add(patch.key)

    def __bool__(self) -> bool:
        return bool(self._edited)

    @property
    def regions(self) -> list[str]:
        """The outermost layers whose `forward` was replaced."""
        found: list[str] = []
        for path, names in sorted(self._edited.items(), key=lambda item: item[0]):
            if path and names & {"forward", "_old_forward"} and not is_within(path, found):
                found.append(path)
        return found

    @property
    def stays_in_regions(self) -> bool:
        regions = self.regions
        return all(is_within(path, regions) for path in self._edited)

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
        return Policy(follows, by_retracing, target.on_change)

    @property
    def cache_policy(self) -> Policy:
        """A cache runs the live model, and the attributes that it has added are its own state."""
        policy, state = self.policy, defaultdict[Any, set[str]](set)
        for patch in self._patches:
            if patch.old is ABSENT and patch.key not in (self._entry, *CALL_ATTRIBUTES):
                state[patch.layer].add(patch.key)
        if self and not self._target.follows:
            follows = ALL_CHANGES - {"gradients"}  # a skipped step has none
            policy = replace(policy, follows=follows, by_retracing=follows)
        return replace(policy, cache_state=state)
