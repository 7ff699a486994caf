"""What a family says about itself, and what it is given."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...kernels.grouped_linear import GroupedLinear
from ...kernels.head_norm import rotary_table
from ...kernels.launching import side_by_side
from ...kernels.linear import matmul_obstacle
from ..models import without_adapter
from .attention import Attention
from .dense import Dense, Fp8Dense, Int8Dense

_DENSE = {"model": Dense, "fp8": Fp8Dense, "int8": Int8Dense}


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
    """Whether a `Handover` is safe in the plain models. These must hand each block's result
    straight to the next, unless they get a ControlNet's samples. Blocks must use their input and
    result only through a `Stream`."""
    sensitive: Sequence[str] = ()
    """Layers that 8 bits would harm, as the option `skip` names them."""
    obstacle: Callable[[Any], str | None] = lambda model: None
    """What in a model's configuration the blocks do not implement."""
    pipelines: Mapping[str, Callable[[Any], None]] = field(default_factory=dict)
    """By the name of a pipeline's class, a change to it that speeds up its loop."""


class Kernels:
    """The linear layers and attention of one model. Only they differ between precisions."""

    def __init__(
        self, precision: str, dtype: torch.dtype, skipped: Collection[nn.Module] = ()
    ) -> None:
        self._precision, self._dtype, self._skipped = precision, dtype, skipped
        self._attentions: dict[int, Attention] = {}
        self._in_this_step: dict[object, tuple[Tensor, object]] | None = None

    def dense(self, *layers: nn.Module) -> Dense:
        """Layers that read the same input, as one. Their outputs lie side by side."""
        [whole] = self.split_dense(*layers, at=[])
        return whole

    def split_dense(self, *layers: nn.Module, at: list[int]) -> list[Dense]:
        """The same, cut into several before the outputs numbered `at`."""
        linears: list[Any] = [without_adapter(layer) for layer in layers]
        weights = _merged([each.weight for each in linears]).tensor_split(at)
        biases: Sequence[Tensor | None] = [None] * len(weights)
        if any(each.bias is not None for each in linears):
            biases = _merged([each.bias for each in linears]).tensor_split(at)
        kind = _DENSE[self._precision] if self._is_quantised(linears) else Dense
        parts = [*map(kind, weights, biases)]
        self._free(linears)
        return parts

    def modulation(self, *layers: nn.Module) -> Callable[[Tensor], tuple[Tensor, ...]]:
        """Layers with a bias that read the SiLU of a few rows. In 8 bits their weights are int8."""
        linears = [without_adapter(layer) for layer in layers]
        grouped = GroupedLinear(linears, int8=self._is_quantised(linears))
        self._free(linears)
        return lambda embedding: grouped(self._once(functional.silu, embedding))

    def attention(self, head_dim: int) -> Attention:
        return self._attentions.setdefault(head_dim, Attention(self._precision, head_dim))

    def rotary(self, *angles: Tensor) -> Tensor:
        """From complex numbers, or from cosines and sines. Their last dimension is a head's."""
        return self._once(rotary_table, self._dtype, *angles)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Within it, blocks that are given the same tensors share what they derive from them."""
        self._in_this_step = {}
        try:
            yield
        finally:
            self._in_this_step = None

    def unused(self, device: torch.device) -> dict[str, str]:
        """Checks the Hopper kernels on the card, and says which of them will not run, and why."""
        checks = {
            kernel.name: partial(attention.obstacle, kernel, device, self._dtype)
            for attention in self._attentions.values()
            for kernel in attention.kernels
        }
        operands = _DENSE[self._precision].operands or self._dtype
        checks["matmul"] = partial(matmul_obstacle, device, operands, self._dtype)
        obstacles = zip(checks, side_by_side(checks.values()), strict=True)
        return {name: f"not used, since it {why}" for name, why in obstacles if why}

    def _once(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        known = {} if self._in_this_step is None else self._in_this_step
        key = function, *map(id, arguments)
        if key not in known:
            known[key] = function(*arguments), arguments  # or their ids could be used again
        return known[key][0]

    def _is_quantised(self, layers: Sequence[nn.Module]) -> bool:
        return self._precision != "model" and not any(layer in self._skipped for layer in layers)

    def _free(self, layers: Sequence[Any]) -> None:
        """Emptied rather than cast: without their scales, 8-bit values would pass for weights."""
        for layer in layers if self._is_quantised(layers) else ():
            layer.weight.data = layer.weight.new_empty(0)


def _merged(parameters: Sequence[Tensor]) -> Tensor:
    """One tensor, of which the parameters become views, so that there is no second copy."""
    if len(parameters) == 1:
        return parameters[0].detach()
    whole = torch.cat(list(parameters))
    for parameter, rows in zip(parameters, whole.split([*map(len, parameters)]), strict=True):
        parameter.data = rows
    return whole
