"""What a family says about itself, and what it is given."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...core.errors import Unsupported
from ...kernels.head_norm import rotary_table
from ...kernels.launching import is_rehearsal, run_in_threads
from ...kernels.linear import matmul_obstacle
from ...kernels.linear_8bit import FP8
from ...kernels.low_rank import LoraTable
from ..models import without_adapter, write_counts
from ..quantised import quantise_
from ..quantised.checkpoints import dequantise_
from .attention import Attention, AttentionChoice
from .dense import Dense, Matmul, MatrixOf, Modulation, matrix_of, merged_layer, operands_of
from .loras import table_of
from .padding import Trimmed

T = TypeVar("T")
M = TypeVar("M", bound=Matmul)

OPERANDS = {"model": None, "fp8": FP8, "int8": torch.int8}

_in_this_step: ContextVar[dict[object, tuple[Any, object]]] = ContextVar("in this step")


@dataclass(frozen=True, kw_only=True)
class Family:
    blocks: Mapping[type[nn.Module], Callable[[Any, "Kernels"], Callable[..., Any]]]
    """For each class of block, what makes the replacement of its `forward`. That takes, by name,
    the arguments that it implements. Any other is refused if it is given."""
    method: str = "forward"
    """Of the model. Any other marks a decoder, which keeps its precision and its own weights."""
    cuda_graphs: bool | Callable[[Mapping[str, Any]], bool] = True
    """False if the blocks run so long that launching their kernels from Python costs nothing. A
    function decides that from the model's arguments, and only where `padded` is used."""
    plain_models: Collection[type] = ()
    """If `cuda_graphs` is True they get one graph, which is quicker than one for each block. Their
    `forward` must then keep no state, and never wait for the GPU."""
    defers_sums: bool = False
    """Whether a `DeferredResidual` is safe in the plain models. These must hand each block's result
    straight to the next. Blocks must use their input and result only through a `Stream`."""
    chains: Mapping[type, Sequence[str]] = field(default_factory=dict)
    """By a model that is not plain, the arguments that a block's results become in the next, if
    all others stay the same. Each list of blocks then runs as one, with deferred sums."""
    detours: Collection[str] = ("controlnet_block_samples", "controlnet_single_block_samples")
    """Arguments of the model with which it does more between its blocks than those two allow."""
    trimmed: Callable[[dict[str, Any]], Trimmed] = lambda arguments: Trimmed(arguments, {})
    """Takes from the arguments of a list in `chains` what would make no difference, such as masked
    tokens. It runs before any CUDA graph, so it may wait for the GPU."""
    padded: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    """Gives the arguments of a block one of few shapes, by more tokens under a mask.
    It is used where a new shape would need new CUDA graphs, and a mask costs next to nothing."""
    sensitive: Sequence[str] = ()
    """Layers that 8 bits would harm, as the option `skip` names them."""
    obstacle: Callable[[Any], str | None] = lambda model: None
    """What in a model's configuration the blocks do not implement."""
    optional: Mapping[type[nn.Module], Callable[[Any], str | None]] = field(default_factory=dict)
    """Those of `blocks` that `method` never runs, such as an encoder, each with what in a block it
    does not implement. One that cannot be fused is left as it is, and named in the notes."""
    pipelines: Mapping[str, Callable[[Any], None]] = field(default_factory=dict)
    """By the name of a pipeline's class, a change to it that speeds up its loop."""


class Kernels:
    """Gives a model's blocks their linear layers and attention. Only these differ by precision."""

    def __init__(
        self,
        precision: str,
        dtype: torch.dtype,
        device: torch.device,
        *,
        skipped: Collection[nn.Module] = (),
        attention: AttentionChoice | None = None,
        matrix_of: MatrixOf = matrix_of,
        has_weights_there: bool = True,
    ) -> None:
        """Without the weights on `device`, it only quantises them there, and nothing may be run."""
        self._precision, self.dtype, self._device = precision, dtype, device
        self._skipped, self._matrix_of, self._reads_loras = skipped, matrix_of, has_weights_there
        self._attention = attention or AttentionChoice.of_this_thread()
        self._attentions: dict[int, Attention] = {}
        self._matmuls: list[Matmul] = []
        self._derived_from: list[Tensor] = []
        self._write_counts: list[int] = []
        self._lora_scale = 1.0
        with torch.inference_mode(False):  # or no call outside that mode could write to it
            self._lora_factor = torch.ones((), dtype=torch.float32, device=device)
        self.matrices: list[Sequence[nn.Module]] = []
        """The layers of each, without their LoRAs."""
        self.has_loras = False

    def dense(self, *layers: nn.Module) -> Dense:
        """Layers that read the same input, as one. Their outputs lie side by side."""
        [whole] = self.split_dense(*layers, at=[])
        return whole

    def split_dense(self, *layers: nn.Module, at: list[int]) -> list[Dense]:
        """The same, cut into several before the outputs numbered `at`."""
        linears = self._in_own_precision(layers, OPERANDS[self._precision])
        whole = merged_layer(linears, self._matrix)
        return [
            self._kept(Dense(linears, whole.outputs(start, end), self._loras(layers, start or 0)))
            for start, end in pairwise([0, *at, None])
        ]

    def modulation(self, *layers: nn.Module) -> Callable[[Tensor], tuple[Tensor, ...]]:
        """Layers with a bias that read the SiLU of a few rows. In 8 bits their weights are int8."""
        operands = None if self._precision == "model" else torch.int8
        linears = self._in_own_precision(layers, operands, is_rotated=False)
        if any(operands_of(each) and not operands for each in linears):
            raise Unsupported("a stage has put modulation in 8 bits; name it in the option skip")
        modulation = self._kept(Modulation(linears, self._matrix, self._loras(layers, 0)))
        return lambda embedding: modulation(once(functional.silu, embedding))

    def attention(self, head_dim: int) -> Attention:
        if head_dim not in self._attentions:
            self._attentions[head_dim] = Attention(self._precision, head_dim, self._attention)
        return self._attentions[head_dim]

    def rotary(self, *angles: Tensor) -> Tensor:
        """From complex numbers, or from cosines and sines. Their last dimension is a head's."""
        return once(rotary_table, self.dtype, *angles)

    @staticmethod
    @contextmanager
    def step() -> Iterator[None]:
        """Within it, blocks that are given the same tensors share what they derive `once`."""
        token = _in_this_step.set({})
        try:
            yield
        finally:
            _in_this_step.reset(token)

    @property
    def can_be_captured(self) -> bool:
        return all(each.can_be_captured for each in self._attentions.values())

    @cached_property
    def takes_masks(self) -> bool:
        """Whether our own attention runs, which a mask over the keys does not slow down."""
        return all(
            not any(each.obstacle(kernel, self._device, self.dtype) for kernel in each.kernels)
            for each in self._attentions.values()
        )

    def follow_new_weights(self) -> None:
        if (counts := write_counts(self._derived_from)) != self._write_counts:
            self._write_counts = counts
            for matmul in self._matmuls:
                matmul.renew()

    def scale_loras(self, scale: float) -> None:
        """On top of each LoRA's own scale."""
        if scale != self._lora_scale:
            self._lora_factor.fill_(scale)
            self._lora_scale = scale

    @contextmanager
    def pretending(self, has_loras: bool) -> Iterator[None]:
        """To compile as if every matmul had a LoRA, or none had. Nothing may be launched."""
        before = [each.loras for each in self._matmuls]
        stand_in = next(filter(None, before)).for_any_matmul() if has_loras else None
        for each in self._matmuls:
            each.loras = stand_in
        try:
            yield
        finally:
            for each, loras in zip(self._matmuls, before, strict=True):
                each.loras = loras

    def obstacles(self) -> dict[str, str | None]:
        """Checks the Hopper kernels on the card, and says by name why any of them will not run."""
        checks = {
            kernel.name: partial(attention.obstacle, kernel, self._device, self.dtype)
            for attention in self._attentions.values()
            for kernel in attention.kernels
        }
        denses = (each for each in self._matmuls if isinstance(each, Dense))
        operands = next(filter(None, (each.operands for each in denses)), self.dtype)
        check = partial(matmul_obstacle, self._device, operands, self.dtype)
        checks["matmul"] = partial(check, False)
        if self.has_loras:
            checks["LoRA matmul"] = partial(check, True)
        return dict(zip(checks, run_in_threads(checks.values()), strict=True))

    def _matrix(self, linears: Sequence[nn.Module]) -> Tensor:
        self.matrices.append(linears)
        return self._matrix_of(linears)

    def _kept(self, matmul: M) -> M:
        self._matmuls.append(matmul)
        self._derived_from += (sources := matmul.derives_from)
        self._write_counts += write_counts(sources)
        self.has_loras |= matmul.loras is not None
        return matmul

    def _loras(self, layers: Sequence[nn.Module], first_output: int) -> LoraTable | None:
        return table_of(layers, first_output, self._lora_factor) if self._reads_loras else None

    def _in_own_precision(
        self, layers: Sequence[nn.Module], operands: torch.dtype | None, is_rotated: bool = True
    ) -> list[Any]:
        linears = [without_adapter(layer) for layer in layers]
        is_kept = operands is None or any(each in self._skipped for each in linears)
        for each in linears:
            if operands and not is_kept and not operands_of(each):
                quantise_(each, operands, self._device, is_rotated=is_rotated)
            dequantise_(each, self._device)
        return linears


def is_stock_step() -> bool:
    """True only if a block's arguments come from nothing but the library's own model."""
    return _in_this_step.get(None) is not None


def once(function: Callable[..., T], *arguments: Any) -> T:
    """The blocks of a step share its result, if they give it the very same objects."""
    if is_rehearsal():  # its kernels do not run, so their outputs hold nothing
        return function(*arguments)
    known, key = _in_this_step.get({}), (function, *map(id, arguments))
    if key not in known:
        known[key] = function(*arguments), arguments  # or their ids could be used again
    result: T = known[key][0]
    return result
