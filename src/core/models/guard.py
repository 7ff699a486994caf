"""Around every call of compiled code: a change to the model takes effect, or is refused by name."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..contract.backend import ALL_CHANGES, ChangeKind, Target, attribute_of
from ..errors import Unsupported
from .call_lock import this_thread
from .code_watch import CodeWatch
from .edits import Edits, Policy
from .layer_state import CALL_ATTRIBUTES, Change
from .patches import Patches
from .precision import autocast_dtype
from .snapshot import Snapshot
from .tensors import map_tensors, tensors_in
from .torch_private import forget_traced_code, is_being_traced
from .weight_samples import WeightSamples, stream_at_this_point

Function = Callable[..., Any]


def guard_regions(
    target: Target, module: nn.Module, regions: Iterable[str], policy: Policy, patches: Patches
) -> None:
    """A model's own code can change a block within a call, as it does for a LoRA's `scale`."""
    # The weights' values are the concern of the guard around the whole target.
    policy = replace(policy, follows=policy.follows | {"weights"})
    for path in regions if _needs_region_guards(policy) else ():
        region = module.get_submodule(path)
        attribute = attribute_of(region, "forward")
        snapshot = Snapshot(region, CALL_ATTRIBUTES, policy.cache_state)
        part = replace(target, name=f"{target.name}.{path}")
        guard = _Guard(part, region, policy, snapshot)
        patches.assign(part.name, region, attribute, guard(vars(region)[attribute]))


def guarded(
    target: Target, module: nn.Module, edits: Edits, policy: Policy, entries: Collection[str]
) -> Callable[[Function], Function]:
    """A decorator for the compiled method. `entries` are the module's methods that get one."""
    # Around regions that have guards of their own, the model's own code still runs.
    is_left_to_regions = edits.stays_in_regions and _needs_region_guards(policy)
    watched = (ALL_CHANGES - policy.follows) & {"weights"} if is_left_to_regions else ALL_CHANGES
    outside = (*entries, *CALL_ATTRIBUTES)
    snapshot = Snapshot(module, outside, policy.cache_state) if watched else None
    code = CodeWatch(module, target.method)
    return _Guard(target, module, policy, snapshot, watched, code)


def _needs_region_guards(policy: Policy) -> bool:
    return not policy.follows | policy.by_retracing >= {"settings", "layers", "hooks"}


class _Guard:
    def __init__(
        self,
        target: Target,
        module: nn.Module,
        policy: Policy,
        snapshot: Snapshot | None,
        watched: Collection[ChangeKind] = ALL_CHANGES,
        code: CodeWatch | None = None,
    ) -> None:
        """`watched` are the kinds of change to the snapshot that concern this guard."""
        self._name, self._device, self._lock = target.name, target.device, target.lock
        self._module, self._policy = module, policy
        self._snapshot, self._watched, self._code = snapshot, watched, code
        self._autocast = autocast_dtype(target.device.type)
        is_copied = "weights" not in policy.follows
        self._samples = WeightSamples(snapshot.weights) if snapshot and is_copied else None

    def __call__(self, compiled: Function) -> Function:
        @functools.wraps(compiled, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() and this_thread.lock is None:
                return torch.compiler.disable(call)(*args, **kwargs)  # the user's own torch.compile
            if is_being_traced():
                return compiled(*args, **kwargs)
            if torch.is_grad_enabled() and "gradients" not in self._policy.follows:
                return self._without_gradients(call, args, kwargs)
            with self._lock():
                return self._run(compiled, args, kwargs)

        return call

    def _run(self, compiled: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        self._follow_or_refuse()
        samples = self._samples
        stream = stream_at_this_point(self._device) if samples else None
        try:
            output = compiled(*args, **kwargs)
        finally:
            own = self._accept_own_changes()
        if samples and self._snapshot:  # only now, so that it passes while the GPU works
            weights = {k: weight for k, weight in self._snapshot.weights.items() if k not in own}
            for name in samples.changed(weights, stream):
                self._refuse(f"{name} has other values")
        return output

    def _follow_or_refuse(self) -> None:
        policy, now = self._policy, autocast_dtype(self._device.type)
        if now != self._autocast and "autocast" not in policy.follows:
            self._refuse(f"autocast was {self._autocast or 'off'}, and is now {now or 'off'}")
        snapshot = self._snapshot and self._snapshot.retaken()
        changes = list(self._changes_to(snapshot))
        unfollowed = [change for change in changes if change.kind not in policy.follows]
        for change in unfollowed:
            if change.kind not in policy.by_retracing:
                self._refuse(change.text)
        if unfollowed:
            forget_traced_code()
        if unfollowed or any(change.kind != "weights" for change in changes):
            for react in policy.on_change:
                react()
            snapshot = snapshot and snapshot.retaken()
        if snapshot and any(change.kind == "weights" for change in unfollowed):
            self._samples = WeightSamples(snapshot.weights)
        self._snapshot = snapshot

    def _changes_to(self, snapshot: Snapshot | None) -> Iterator[Change]:
        for change, can_be_followed in self._code.changes() if self._code else ():
            if not can_be_followed:
                self._refuse(change.text)
            yield change
        if snapshot and self._snapshot and snapshot is not self._snapshot:
            changes = list(self._snapshot.changes_to(snapshot))
            yield from (change for change in changes if change.kind in self._watched)
            if self._samples and changes:
                for name in self._samples.changed(snapshot.weights):
                    yield Change("weights", f"{name} has other values", name)

    def _accept_own_changes(self) -> set[str]:
        """What changes during a call is the model's state. Returns the tensors among that."""
        if self._code:
            self._code.accept()
        if not self._snapshot or (now := self._snapshot.retaken()) is self._snapshot:
            return set()
        changes = list(self._snapshot.changes_to(now))
        # No model loads an adapter by itself. Another thread did, and the next call must see that.
        if not any(change.is_of_adapter for change in changes):
            self._snapshot = now
            if self._samples and any(change.kind == "weights" for change in changes):
                self._samples = WeightSamples(now.weights)
        return {change.tensor for change in changes}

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
