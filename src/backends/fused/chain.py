"""Blocks whose model only hands their results on: a list of them runs as one, at few lengths."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ... import Unsupported
from ...toolkit.block_graphs import BlockGraphs
from ...toolkit.fused import Family, Kernels, Trimmed
from ...toolkit.fused.stream import DeferredResidual


@dataclass(frozen=True, eq=False)
class Chain:
    blocks: Sequence[Callable[..., Any]]
    handed_on: Sequence[str]
    """The arguments that a block's results become."""
    trimmed: Callable[[dict[str, Any]], Trimmed]

    def __call__(self, **inputs: Any) -> Any:
        residual = DeferredResidual()
        with Kernels.step():
            for block in self.blocks:
                with residual.around_block(is_followed=block is not self.blocks[-1]):
                    result = block(**inputs)
                inputs = self.after(inputs, result)
        return result

    def after(self, inputs: dict[str, Any], result: Any) -> dict[str, Any]:
        return inputs | dict(zip(self.handed_on, _as_tuple(result), strict=True))

    def run(self, inputs: dict[str, Any], graphs: BlockGraphs | None) -> Any:
        own, kept = self.trimmed(inputs)
        result = graphs.run(self, own) if graphs else self(**own)
        whole = tuple(
            inputs[name].index_copy(1, kept[name], each) if name in kept else each
            for name, each in zip(self.handed_on, _as_tuple(result), strict=True)
        )
        return whole if isinstance(result, tuple) else whole[0]


def chains_of(
    model: nn.Module, fused: Mapping[nn.Module, Callable[..., Any]], family: Family
) -> dict[nn.Module, Chain]:
    chains: dict[nn.Module, Chain] = {}
    handed_on = family.chains.get(type(model), ())
    for blocks in model.children() if handed_on else ():
        if isinstance(blocks, nn.ModuleList) and all(each in fused for each in blocks):
            chains |= dict.fromkeys(
                blocks, Chain([fused[each] for each in blocks], handed_on, family.trimmed)
            )
    return chains


class PaddedGraphs(BlockGraphs):
    """A new length of the prompt then seldom needs a new graph."""

    def __init__(
        self, pad: Callable[[dict[str, Any]], dict[str, Any]], handed_on: Sequence[str]
    ) -> None:
        super().__init__()
        self.pad, self._handed_on = pad, handed_on

    def run(self, block: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        result = super().run(block, self.pad(arguments))
        if not self._handed_on:
            return result
        results = zip(self._handed_on, _as_tuple(result), strict=True)
        cut = tuple(each[:, : arguments[name].shape[1]] for name, each in results)
        return cut if isinstance(result, tuple) else cut[0]


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


class ChainRunner:
    """For one call of a model. A chain's first block does the work, and the others pass it on."""

    def __init__(self, graphs: BlockGraphs | None) -> None:
        self._graphs, self._result = graphs, None
        self._expected: dict[str, Any] = {}

    def run(self, chain: Chain, block: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        if block is chain.blocks[0]:
            self._result = chain.run(inputs, self._graphs)
            self._expected = chain.after(inputs, self._result)
        elif any(inputs.get(k) is not self._expected.get(k) for k in inputs | self._expected):
            raise Unsupported("the model did not hand a block's result straight to the next block")
        return self._result
