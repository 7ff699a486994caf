"""For backends that build on `torch.export`: a model as a function of its weights and inputs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ..core.contract.backend import Call, Target
from ..core.errors import Unsupported
from .blocks import is_cast_around_calls
from .hooks import hooks_of
from .models import copied, own_tensors, tensor_scales
from .quantised import QuantisedWeight
from .quantised.checkpoints import format_of
from .signature import Constant, Signature, split, split_call

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def require_exportable(target: Target) -> None:
    next(iter(target.calls))  # says so, before anything is changed, if there is no example
    if obstacle := _obstacle(target):
        raise Unsupported(f"torch.export cannot take {target.name}: {obstacle}")


def split_example(target: Target, call: Call) -> tuple[Signature, list[torch.Tensor]]:
    signature, inputs = split_call(*call)
    if opaque := signature.opaque_types():
        what = f"what is inside arguments of the type {' and '.join(opaque)}"
        raise _frozen(target.name, f"{what}; use inductor-regional")
    return signature, inputs


def separate_copies(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Export would read a tensor that an example passes twice as one input, in every later call."""
    return [copied(tensor) for tensor in inputs]


def eager_output(
    module: nn.Module, method: str, signature: Signature, inputs: Sequence[torch.Tensor]
) -> Signature:
    """The signature of eager's output, to fill with the exported code's tensors."""
    before = dict(module.named_buffers())
    args, kwargs = signature.filled(copied(inputs))
    output, _ = split(getattr(module, method)(*args, **kwargs))
    for name, now in module.named_buffers():
        if before.get(name, now) is not now and not torch.equal(before[name], now):
            raise _frozen(type(module).__name__, f"its buffer {name}, which each call replaces")
    if opaque := output.object_types():
        raise _frozen(
            type(module).__name__, f"what is inside outputs of the type {' and '.join(opaque)}"
        )
    return output


def _frozen(name: str, what: str) -> Unsupported:
    return Unsupported(f"torch.export cannot take {name}: it would freeze {what}")


class LiveWeights:
    """Looks the tensors up on every call, so that loading other weights just works."""

    def __init__(self, module: nn.Module, with_scales: bool = True) -> None:
        """The scales of a LoRA that can be hot-swapped come last, and have no names."""
        self.names: list[str] = []
        self._slots: list[tuple[dict[str, Any], str]] = []
        for prefix, layer in module.named_modules():
            for table in own_tensors(layer):
                for key in (
                    k for k, v in table.items() if not isinstance(v, QuantisedWeight | None)
                ):
                    self.names.append(f"{prefix}.{key}".removeprefix("."))
                    self._slots.append((table, key))
        layers = module.modules() if with_scales else ()
        self.scales = [(vars(each)["scaling"], k) for each in layers for k in tensor_scales(each)]
        self._slots += self.scales
        self._addresses: list[int] = []
        self.layouts = [_layout(table[key]) for table, key in self._slots]

    def current(self) -> list[torch.Tensor]:
        tensors = [table[key] for table, key in self._slots]
        # A new dtype, device or memory format means new memory, and addresses are quick to compare.
        addresses = [tensor.data_ptr() for tensor in tensors]
        if addresses != self._addresses:
            names = [*self.names, *["a LoRA's scale"] * len(self.scales)]
            for name, tensor, layout in zip(names, tensors, self.layouts, strict=True):
                if _layout(tensor) != layout:
                    raise Unsupported(
                        f"the exported code was built for {name} as {layout}, "
                        f"and it is now {_layout(tensor)}; compile again"
                    )
            self._addresses = addresses
        return tensors


class WeightsAsInputs(nn.Module):
    """A module's method as a function from tensors to tensors, its weights first.

    With no weights among its constants, an exported graph is small, and serves any block or
    model of the same architecture.
    """

    def __init__(self, module: nn.Module, method: str, signature: Signature) -> None:
        super().__init__()
        self.weights = LiveWeights(module)
        self._signature = signature
        self._name = type(module).__name__
        # In a closure, so that export does not take the module for a child and lift its weights.
        caller = _MethodCaller(module, getattr(module, method))
        self._attributes = [vars(layer) for layer in module.modules()]
        self._call: Callable[..., Any] = lambda weights, args, kwargs: torch.func.functional_call(
            caller, weights, args, kwargs, tie_weights=False
        )

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        names = [f"module.{name}" for name in self.weights.names]
        weights = dict(zip(names, tensors[: len(names)], strict=True))
        count = len(names) + len(self.weights.scales)
        args, kwargs = self._signature.filled(tensors[count:])
        with ExitStack() as restore:
            for held in self._attributes:  # such as `weight_norm` sets, which would stay fake
                restore.callback(held.update, {k: v for k, v in held.items() if torch.is_tensor(v)})
            scales = zip(self.weights.scales, tensors[len(names) : count], strict=True)
            for (scaling, adapter), scale in scales:
                restore.callback(scaling.__setitem__, adapter, scaling[adapter])
                scaling[adapter] = scale
            output, results = split(self._call(weights, args, kwargs))
        if any(isinstance(leaf, Constant) and leaf.kind in _SYMBOLS for leaf in output.leaves):
            raise _frozen(self._name, "an output that is a Python number")
        return tuple(results)


class _MethodCaller(nn.Module):
    """`functional_call` can only call `forward`, and would run the module's hooks again."""

    def __init__(self, module: nn.Module, method: Callable[..., Any]) -> None:
        super().__init__()
        self.module = module
        self.forward = method


def _obstacle(target: Target) -> str | None:
    if is_cast_around_calls(target):
        return "the pipeline casts its weights around each call"
    for layer in target.module.modules():
        if "_hf_hook" in vars(layer):
            return "offloading moves its weights"
        if (quantised := format_of(layer)) and type(layer.weight) is not nn.Parameter:
            return f"its weights are quantised, as {quantised}, in a subclass of Tensor"
        for name in hooks_of(layer):
            return f"diffusers' hook {name} changes its weights or state as it runs"
    return None


def _layout(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)} on {tensor.device} with strides {tensor.stride()}"
