"""CUDA graphs of a text encoder's layers, for as long as the encoder stays as it is."""

from collections.abc import Sequence
from functools import partial
from types import NoneType
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from ...kernels.launching import made_current
from ...toolkit.block_graphs import BlockGraphs
from ...toolkit.models import (
    accelerate_hooks,
    autocast_dtype,
    copied,
    is_replaced,
    tensors_in,
    weights_in,
)

_PLAIN_HOMES = ("torch.nn.", "transformers.models.", "transformers.activations")
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class LayerGraphs:
    """Not one of the whole encoder, whose own code waits for the GPU as it makes its masks."""

    def __init__(self, encoder: nn.Module, layers: Sequence[nn.Module]) -> None:
        self._graphs, self._rehearsed = BlockGraphs(), set[nn.Module]()
        self.captured = set[nn.Module]()
        # An offloaded encoder would have to capture them for each request.
        fixed = () if accelerate_hooks(encoder) else filter(_is_plain, layers)
        self.calls = {layer: partial(_call, layer) for layer in fixed}

    def run(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """For one of `calls`."""
        arguments = {"args": args, "kwargs": kwargs}
        is_replayable = all(map(_can_be_replayed, (*args, *kwargs.values())))
        if is_replayable and layer not in self._rehearsed:
            with _HostWatch() as watch:
                _call(layer, **copied(arguments))
            self._rehearsed.add(layer)
            if watch.has_seen_the_host:
                del self.calls[layer]
        if autocast_dtype("cuda") or not (is_replayable and layer in self.calls):
            return _call(layer, **arguments)
        self.captured.add(layer)
        with made_current(next(layer.parameters()).device):
            return self._graphs.run(self.calls[layer], arguments)


def _call(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def _is_plain(layer: nn.Module) -> bool:
    """A LoRA's scale would be frozen, and a quantised layer may launch past the capture."""
    return all(
        type(each).__module__.startswith(_PLAIN_HOMES) and not is_replaced(each, "forward")
        for each in layer.modules()
    ) and all(type(w) in (nn.Parameter, torch.Tensor) and w.is_cuda for w in weights_in(layer))


def _can_be_replayed(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_can_be_replayed, value))
    is_constant = isinstance(value, int | float | str | NoneType)
    return value.is_cuda if isinstance(value, torch.Tensor) else is_constant


class _HostWatch(TorchDispatchMode):
    """A capture that fails leaves torch's generator and allocator broken, so none is risked."""

    has_seen_the_host = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        self.has_seen_the_host |= (
            not _READS_VALUES.isdisjoint(func.tags)
            or (func is torch.ops.aten.lift_fresh.default and output.is_cuda)
            or any(x.dim() and x.numel() and x.is_cpu for x in tensors_in((args, kwargs, output)))
            or (func is torch.ops.aten._to_copy.default and output.device != args[0].device)
        )
        return output
