"""Around every call of compiled code: a change to the model takes effect, or is refused by name."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..contract.backend import ALL_CHANGES, ChangeKind, Target, attribute_of
from ..errors import Unsupported
from .code_watch import CodeWatch
from .edits import Edits, Policy
from .precision import autocast_dtype
from .snapshot import CALL_ATTRIBUTES, Change, Snapshot
from .tensors import map_tensors, tensors_in
from .torch_private import forget_traced_code
from .weight_samples import WeightSamples

Function = Callable[..., Any]


def guard_regions(
    target: Target, module: nn.Module, regions: Iterable[str], policy: Policy
) -> None:
    """A model's own code can change a block within a call, as it does for a LoRA's `scale`."""
    # The weights' values are the concern of the guard around the whole target.
    policy = Policy(policy.follows | {"weights"}, policy.allows | {"weights"}, policy.on_change)
    for path in regions if _needs_region_guards(policy) else ():
        region = module.get_submodule(path)
        attribute = attribute_of(region, "forward")
        guard = _Guard(f"{target.name}.{path}", region, target.device, policy)
        guard.snapshot = Snapshot(region, CALL_ATTRIBUTES)
        vars(region)[attribute] = guard(vars(region)[attribute])


def guarded(
    target: Target, module: nn.Module, edits: Edits, policy: Policy, entries: Collection[str]
) -> Callable[[Function], Function]:
    """A decorator for the compiled method. `entries` are the module's methods that get one."""
    guard = _Guard(target.name, module, target.device, policy)
    guard.code = CodeWatch(module, target.method)
    # Around regions that have guards of their own, the model's own code still runs.
    if edits.stays_in_regions and _needs_region_guards(policy):
        guard.free = ALL_CHANGES - {"weights"}
    if not guard.free or "weights" not in policy.follows:
        guard.snapshot = Snapshot(module, (*entries, *CALL_ATTRIBUTES))
    if guard.snapshot and "weights" not in policy.follows:
        guard.samples = WeightSamples(guard.snapshot.weights)
    return guard


def _needs_region_guards(policy: Policy) -> bool:
    return not policy.allows >= ALL_CHANGES - {"weights", "autocast", "gradients"}


class _Guard:
    snapshot: Snapshot | None = None
    code: CodeWatch | None = None
    samples: WeightSamples | None = None
    free: Collection[ChangeKind] = ()
    """Changes in the snapshot that are no concern of this guard."""

    def __init__(self, name: str, module: nn.Module, device: torch.device, policy: Policy) -> None:
        self._name, self._module, self._device, self._policy = name, module, device.type, policy
        self._autocast = autocast_dtype(self._device)
        self._weights_move = False

    def __call__(self, compiled: Function) -> Function:
        @functools.wraps(compiled, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():  # within other compiled code, which has its guard
                return compiled(*args, **kwargs)
            if torch.is_grad_enabled() and "gradients" not in self._policy.follows:
                return self._without_gradients(call, args, kwargs)
            self._follow_or_refuse()
            changed_weights = self.samples.start() if self.samples else tuple
            try:
                output = compiled(*args, **kwargs)
            finally:
                own = self._accept_own_changes()
            for name in changed_weights():
                if name not in own:
                    self._refuse(f"{name} has other values")
            return output

        return call

    def _follow_or_refuse(self) -> None:
        policy, now = self._policy, autocast_dtype(self._device)
        if now != self._autocast and "autocast" not in policy.follows:
            self._refuse(f"autocast was {self._autocast or 'off'}, and is now {now or 'off'}")
        snapshot = self.snapshot and self.snapshot.retaken()
        changes = list(self._changes_to(snapshot))
        unfollowed = [change for change in changes if change.kind not in policy.follows]
        for change in unfollowed:
            if change.kind not in policy.allows:
                self._refuse(change.text)
        if unfollowed:
            forget_traced_code()
        if unfollowed or any(change.kind != "weights" for change in changes):
            for react in policy.on_change:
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
            for name in self.samples.start()() if changes else ():
                yield Change("weights", f"{name} has other values", name)

    def _accept_own_changes(self) -> set[str]:
        """What changes during a call is the model's state. Returns the weights that it wrote to."""
        written: set[str] = set()
        if self.code:
            self.code.accept()
        if self.snapshot and (now := self.snapshot.retaken()) is not self.snapshot:
            changes = list(self.snapshot.changes_to(now)) if self.samples else []
            self._weights_move |= any(change.kind == "storage" for change in changes)
            if written := {change.tensor for change in changes if change.kind == "weights"}:
                self.samples = WeightSamples(now.weights)
            self.snapshot = now
        if self.samples and self._weights_move:
            self.samples.bind({})
        return written

    def _without_gradients(self, call: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        """Inference often runs with gradients left on, so only their use is an error."""
        refusal = f"{self._name} was compiled for inference, and gives no gradients"
        tracked = [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]
        if any(tensor.is_leaf for tensor in tracked):
            raise Unsupported(f"{refusal}; call it under torch.no_grad()")
        with torch.no_grad():
            output = call(*args, **kwargs)
        tracked += [weight for _, weight in self._module.named_parameters() if weight.requires_grad]
        return map_tensors(lambda each: _NoBackward.apply(each, refusal, *tracked), output)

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
