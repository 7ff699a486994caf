"""Around every call of compiled code: a change to the model takes effect, or is refused by name."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..contract.backend import ALL_CHANGES, FOLLOWED_BY_DYNAMO, ChangeKind, Target, attribute_of
from ..errors import Unsupported
from .code_watch import CodeWatch
from .precision import autocast_dtype
from .snapshot import CALL_ATTRIBUTES, Change, Snapshot
from .tensors import tensors_in
from .torch_private import (
    child_modules,
    forget_traced_code,
    forward_hooks,
    is_traced_from,
    own_tensors,
    tree_map_only,
)
from .weight_samples import WeightSamples

Function = Callable[..., Any]


class Edits:
    """What a backend does to a target. Create it before compiling; it keeps no weight alive."""

    def __init__(self, target: Target) -> None:
        self._target, self._before = target, _identities(target.module)

    def read(self, module: nn.Module) -> None:
        """Call it once the backend is done, with the module that the pipeline now holds."""
        target, before = self._target, self._before
        attribute = attribute_of(module, target.method)
        is_replaced = module is not target.module or getattr(module, attribute) != target.forward
        edited = {
            path: names
            for path, now in _identities(module).items()
            if (names := {name for name, _ in now.items() ^ before.get(path, {}).items()})
        }
        edited[""] = edited.get("", set()) - {attribute} | ({attribute} if is_replaced else set())
        self.is_empty = not any(edited.values())
        self.regions = _outermost(
            path for path, names in edited.items() if path and names & {"forward", "_old_forward"}
        )
        self.stays_in_regions = all(
            _is_within(path, self.regions) for path, names in edited.items() if names
        )
        self.is_only_traced = all(
            name in (attribute, *CALL_ATTRIBUTES) and is_traced_from(layer, vars(layer).get(name))
            for path, names in edited.items()
            for layer in [module.get_submodule(path)]
            for name in names
        )


def guard_regions(target: Target, module: nn.Module, edits: Edits) -> None:
    """A model's own code can change a block within a call, as it does for a LoRA's `scale`."""
    for path in () if _is_traced(target, edits) else edits.regions:
        region, follows = module.get_submodule(path), {"weights", *target.follows}
        attribute = attribute_of(region, "forward")
        guard = _Guard(target, f"{target.name}.{path}", region, follows)
        guard.snapshot = Snapshot(region, CALL_ATTRIBUTES)
        vars(region)[attribute] = guard.around(vars(region)[attribute])


def guarded(
    target: Target, module: nn.Module, edits: Edits, compiled: Function, entries: Collection[str]
) -> Function:
    """`entries` are the module's methods that get a guard."""
    if edits.is_empty:
        return compiled
    is_traced = _is_traced(target, edits)
    follows = target.follows | (FOLLOWED_BY_DYNAMO if edits.is_only_traced else set())
    guard = _Guard(target, target.name, module, follows)
    guard.is_traced, guard.code = is_traced, CodeWatch(module, target.method)
    if edits.stays_in_regions and not is_traced:  # around them, the model's own code still runs
        guard.free = ALL_CHANGES - {"weights"}
    if not guard.free or "weights" not in follows:
        guard.snapshot = Snapshot(module, (*entries, *CALL_ATTRIBUTES))
        guard.samples = None if "weights" in follows else WeightSamples(guard.snapshot.weights)
    return guard.around(compiled)


class _Guard:
    snapshot: Snapshot | None = None
    code: CodeWatch | None = None
    samples: WeightSamples | None = None
    is_traced = False
    free: Collection[ChangeKind] = ()
    """Changes in the snapshot that are no concern of this guard."""

    def __init__(
        self, target: Target, name: str, module: nn.Module, follows: Collection[str]
    ) -> None:
        # Not the target itself, which would keep its examples alive.
        self._name, self._module, self._follows = name, module, follows
        self._device, self._on_change = target.device.type, target.on_change
        self._autocast = autocast_dtype(self._device)
        self._weights_move = False

    def around(self, compiled: Function) -> Function:
        @functools.wraps(compiled, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():  # within other compiled code, which has its guard
                return compiled(*args, **kwargs)
            if torch.is_grad_enabled() and "gradients" not in self._follows:
                return self._without_gradients(call, args, kwargs)
            self._follow_or_refuse()
            changed_weight = self.samples.read() if self.samples else lambda: None
            try:
                output = compiled(*args, **kwargs)
            finally:
                self._accept_own_changes()
            if name := changed_weight():
                self._refuse(f"{name} has other values")
            return output

        return call

    def _follow_or_refuse(self) -> None:
        if (
            now := autocast_dtype(self._device)
        ) != self._autocast and "autocast" not in self._follows:
            self._refuse(f"autocast was {self._autocast or 'off'}, and is now {now or 'off'}")
        snapshot = self.snapshot and self.snapshot.retaken()
        changes = list(self._changes_to(snapshot))
        unfollowed = [change for change in changes if change.kind not in self._follows]
        if unfollowed and not self.is_traced:
            self._refuse(unfollowed[0].text)
        if unfollowed:
            forget_traced_code()
        if unfollowed or any(change.kind != "weights" for change in changes):
            for react in self._on_change:
                react()
            snapshot = snapshot and snapshot.retaken()
        if snapshot and self.samples and any(change.kind == "weights" for change in unfollowed):
            self.samples = WeightSamples(snapshot.weights)
        self.snapshot = snapshot
        if changes and self.code:
            self.code.accept()

    def _changes_to(self, snapshot: Snapshot | None) -> Iterator[Change]:
        for change, can_be_followed in self.code.changes() if self.code else ():
            if not can_be_followed:
                self._refuse(change.text)
            yield change
        if not (snapshot and self.snapshot):
            return
        changes = [*self.snapshot.changes_to(snapshot)] if snapshot is not self.snapshot else []
        yield from (change for change in changes if change.kind not in self.free)
        if self.samples and (changes or self._weights_move):
            # Offloading moves weights in every generation, and the samples must not hold them.
            self._weights_move |= any(change.kind == "storage" for change in changes)
            self.samples.bind(snapshot.weights)
            if changes and (name := self.samples.read()()):
                yield Change("weights", f"{name} has other values")

    def _accept_own_changes(self) -> None:
        """What changes during a call is the model's state, such as a cache."""
        if self.code:
            self.code.accept()
        if self.snapshot and (now := self.snapshot.retaken()) is not self.snapshot:
            if self.samples:
                kinds = {change.kind for change in self.snapshot.changes_to(now)}
                self._weights_move |= "storage" in kinds
                self.samples = WeightSamples(now.weights) if "weights" in kinds else self.samples
            self.snapshot = now
        if self.samples and self._weights_move:
            self.samples.bind({})

    def _without_gradients(self, call: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        """Inference often runs with gradients left on, so only their use is an error."""
        refusal = f"{self._name} was compiled for inference, and gives no gradients"
        tracked = [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]
        if any(tensor.is_leaf for tensor in tracked):
            raise Unsupported(f"{refusal}; call it under torch.no_grad()")
        with torch.no_grad():
            output = call(*args, **kwargs)
        tracked += [weight for _, weight in self._module.named_parameters() if weight.requires_grad]
        return tree_map_only(
            Tensor, lambda each: _NoBackward.apply(each, refusal, *tracked), output
        )

    def _refuse(self, what: str) -> NoReturn:
        raise Unsupported(
            f"{self._name} has changed since it was compiled, and its backend would not follow: "
            f"{what}. Undo that, or load the model again and make the change before optimize"
        )


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: Tensor, refusal: str, *sources: Tensor) -> Tensor:
        context.refusal = refusal
        return output.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise Unsupported(context.refusal)


def _is_traced(target: Target, edits: Edits) -> bool:
    return target.is_traced or edits.is_only_traced


def _identities(module: nn.Module) -> dict[str, dict[object, int]]:
    def own(layer: nn.Module) -> dict[object, int]:
        tables: list[dict[Any, Any]] = [
            vars(layer),
            child_modules(layer),
            *own_tensors(layer),
            *forward_hooks(layer),
        ]
        return {name: id(value) for table in tables for name, value in table.items()}

    return {path: own(layer) for path, layer in module.named_modules()}


def _outermost(paths: Iterable[str]) -> list[str]:
    found: list[str] = []
    for path in paths:
        found += [] if _is_within(path, found) else [path]
    return found


def _is_within(path: str, regions: Iterable[str]) -> bool:
    return any(f"{path}.".startswith(f"{region}.") for region in regions)
