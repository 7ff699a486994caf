"""A denoiser's fused blocks, on its weights and LoRAs as they are. Any change makes a new one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import nn

from ...toolkit.block_graphs import BlockGraphs
from ...toolkit.cuda_graphs import CudaGraphed
from ...toolkit.fused import Kernels
from ...toolkit.fused.stream import DeferredResidual
from .chain import Chain, ChainRunner, PaddedGraphs
from .streaming import Streaming


class Binding(NamedTuple):
    """It alone holds the memory on the GPU that the model does not own, so it is in no cycle."""

    kernels: Kernels
    blocks: Mapping[nn.Module, Callable[..., Any]]
    streaming: Streaming | None
    chains: Mapping[nn.Module, Chain]
    """By block, where the model has any."""
    block_graphs: BlockGraphs | None = None
    padded_graphs: PaddedGraphs | None = None
    """In their place while only the library's code runs between the blocks."""
    whole_graph: CudaGraphed | None = None

    @contextmanager
    def around_call(self, lora_scale: float) -> Iterator[None]:
        self.kernels.follow_new_weights()
        self.kernels.scale_loras(lora_scale)
        with self.streaming.around_call() if self.streaming else nullcontext():
            yield


class Call(NamedTuple):
    """How the blocks run in one call of their model."""

    binding: Binding
    graphs: BlockGraphs | None = None
    residual: DeferredResidual | None = None
    chains: ChainRunner | None = None

    @staticmethod
    def of(block: nn.Module) -> "Call | None":
        """The one of that block's model that is under way."""
        return call if (call := _call.get()) and block in call.binding.blocks else None

    def run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        token = _call.set(self)
        try:
            return forward(*args, **kwargs)
        finally:
            _call.reset(token)

    def resized(self, block: nn.Module, inputs: dict[str, Any]) -> dict[str, Any]:
        """As the fused block will get them."""
        if self.chains and block in self.binding.chains:
            inputs, _ = self.binding.chains[block].trimmed(inputs)
        return self.graphs.pad(inputs) if isinstance(self.graphs, PaddedGraphs) else inputs

    def run_block(self, block: nn.Module, inputs: dict[str, Any], is_followed: bool) -> Any:
        fused, streaming = self.binding.blocks[block], self.binding.streaming
        if self.chains and block in self.binding.chains:
            return self.chains.run(self.binding.chains[block], fused, inputs)
        with streaming.around_block(block) if streaming else nullcontext():
            if self.graphs:
                return self.graphs.run(fused, inputs)
            with self.residual.around_block(is_followed) if self.residual else nullcontext():
                return fused(**inputs)


_call: ContextVar[Call | None] = ContextVar("call of a fused model", default=None)
