"""What a family says about itself, and what it is given."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...core.errors import Unsupported
from ...kernels.grouped_linear import GroupedLinear
from ...kernels.head_norm import rotary_table
from ...kernels.launching import run_in_threads
from ...kernels.linear import matmul_obstacle
from ...kernels.linear_8bit import FP8
from ..models import merged, without_adapter, write_counts
from ..quantised import quantise_
from .attention import Attention
from .dense import Dense, merged_layer, operands_of

OPERANDS = {"model": None, "fp8": FP8, "int8": torch.int8}

_in_this_step: ContextVar[dict[object, tuple[Tensor, object]]] = ContextVar("in this step")


@dataclass(frozen=True, kw_only=True)
class Family:
    blocks: Mapping[type[nn.Module], Callable[[Any, "Kernels"], Callable[..., Any]]]
    """For each class of block, what makes the replacement of its `forward`. That takes, by name,
    the arguments that it implements. Any other is refused if it is given."""
    method: str = "forward"
    """Of the model. Any other marks a decoder, which keeps its precision and its own weights."""
    cuda_graphs: bool = True
    """False if the blocks run so long that launching their kernels from Python costs nothing."""
    plain_models: Collection[type] = ()
    """Those whose `forward` keeps no state and never waits for the GPU. They get one CUDA graph,
    which is quicker than one for each block."""
    defers_sums: bool = False
    """Whether a `DeferredResidual` is safe in the plain models. These must hand each block's result
    straight to the next, unless they get a ControlNet's samples. Blocks must use their input and
    result only through a `Stream`."""
    sensitive: Sequence[str] = ()
    """Layers that 8 bits would harm, as the option `skip` names them."""
    obstacle: Callable[[Any], str | None] = lambda model: None
    """What in a model's configuration the blocks do not implement."""
    pipelines: Mapping[str, Callable[[Any], None]] = field(default_factory=dict)
    """By the name of a pipeline's class, a change to it that speeds up its loop."""


class Kernels:
    """Gives a model's blocks their linear layers and attention. Only these differ by precision."""

    def __init__(
        self,
        precision: str,
        dtype: torch.dtype,
        skipped: Collection[nn.Module] = (),
        attention_backend: Any = None,
    ) -> None:
        self._precision, self._dtype, self._skipped = precision, dtype, skipped
        self._attention_backend = attention_backend
        self._attentions: dict[int, Attention] = {}
        self._matmuls: list[Dense] = []
        self._bounded_by: list[Tensor] = []
        self._write_counts: list[int] = []

    def dense(self, *layers: nn.Module) -> Dense:
        """Layers that read the same input, as one. Their outputs lie side by side."""
        [whole] = self.split_dense(*layers, at=[])
        return whole

    def split_dense(self, *layers: nn.Module, at: list[int]) -> list[Dense]:
        """The same, cut into several before the outputs numbered `at`."""
        linears = self._in_own_precision(layers, OPERANDS[self._precision])
        whole = merged_layer(linears)
        parts = [Dense(linears, whole.outputs(*ends)) for ends in pairwise([0, *at, None])]
        self._matmuls += parts
        self._bounded_by += (sources := parts[0].bounded_by)
        self._write_counts += write_counts(sources)
        return parts

    def modulation(self, *layers: nn.Module) -> Callable[[Tensor], tuple[Tensor, ...]]:
        """Layers with a bias that read the SiLU of a few rows. In 8 bits their weights are int8."""
        if any(operands_of(without_adapter(layer)) for layer in layers):
            raise Unsupported("a stage has put modulation in 8 bits; name it in the option skip")
        operands = None if self._precision == "model" else torch.int8
        linears = self._in_own_precision(layers, operands, is_rotated=False)
        biases = [each.bias for each in linears]
        if operands_of(linears[0]):
            scales = merged([each.weight_scales for each in linears])
            grouped = GroupedLinear([each.weight_values for each in linears], biases, scales)
        else:
            grouped = GroupedLinear([each.weight for each in linears], biases)
        return lambda embedding: grouped(_once(functional.silu, embedding))

    def attention(self, head_dim: int) -> Attention:
        attention = Attention(self._precision, head_dim, self._attention_backend)
        return self._attentions.setdefault(head_dim, attention)

    def rotary(self, *angles: Tensor) -> Tensor:
        """From complex numbers, or from cosines and sines. Their last dimension is a head's."""
        return _once(rotary_table, self._dtype, *angles)

    @staticmethod
    @contextmanager
    def step() -> Iterator[None]:
        """Within it, blocks that are given the same tensors share what they derive from them."""
        token = _in_this_step.set({})
        try:
            yield
        finally:
            _in_this_step.reset(token)

    @property
    def can_be_captured(self) -> bool:
        return all(each.can_be_captured for each in self._attentions.values())

    def follow_new_weights(self) -> None:
        """The matmuls read the live weights, but fp8 also derives its scales from their size."""
        if (counts := write_counts(self._bounded_by)) != self._write_counts:
            self._write_counts = counts
            for matmul in self._matmuls:
                matmul.renew_bounds()

    def obstacles(self, device: torch.device) -> dict[str, str | None]:
        """Checks the Hopper kernels on the card, and says by name why any of them will not run."""
        checks = {
            kernel.name: partial(attention.obstacle, kernel, device, self._dtype)
            for attention in self._attentions.values()
            for kernel in attention.kernels
        }
        operands = next(filter(None, (each.operands for each in self._matmuls)), self._dtype)
        checks["matmul"] = partial(matmul_obstacle, device, operands, self._dtype)
        return dict(zip(checks, run_in_threads(checks.values()), strict=True))

    def _in_own_precision(
        self, layers: Sequence[nn.Module], operands: torch.dtype | None, is_rotated: bool = True
    ) -> list[Any]:
        linears = [without_adapter(layer) for layer in layers]
        if operands is None or any(each in self._skipped for each in linears):
            return linears
        return [quantise_(each, operands, is_rotated=is_rotated) for each in linears]


def _once(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    known, key = _in_this_step.get({}), (function, *map(id, arguments))
    if key not in known:
        known[key] = function(*arguments), arguments  # or their ids could be used again
    return known[key][0]
