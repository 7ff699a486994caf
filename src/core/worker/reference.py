"""Run a module in float32 without holding a float32 copy of all of it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ..contract.backend import Call
from ..models.tensors import weights_in
from ..models.torch_private import tree_map_only

_CAST_WHOLE_BELOW_BYTES = 2**30
_HALF = (torch.bfloat16, torch.float16)


def in_float32(call: Call) -> Call:
    widened: Call = tree_map_only(
        torch.Tensor, lambda t: t.float() if t.dtype in _HALF else t, call
    )
    return widened


@contextmanager
def float32_module(module: nn.Module, whole_below: int = _CAST_WHOLE_BELOW_BYTES) -> Iterator[None]:
    """Within this, `module` computes in true float32. A large one is cast a block at a time."""
    is_large = sum(weight.nbytes for weight in weights_in(module)) >= whole_below
    blocks = list(_listed_blocks(module)) if is_large else []
    with ExitStack() as stack:
        stack.enter_context(_without_tf32())
        stack.enter_context(_widened(_tensors_outside(module, set(blocks))))
        for block in blocks:
            stack.enter_context(_widened_during_calls(block))
        yield


def _listed_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of module lists that are called as a whole."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _listed_blocks(child)


def _tensors_outside(module: nn.Module, blocks: set[nn.Module]) -> Iterator[torch.Tensor]:
    yield from weights_in(module, recurse=False)
    for child in module.children():
        if child not in blocks:
            yield from _tensors_outside(child, blocks)


@contextmanager
def _widened(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    originals = []
    try:
        for tensor in tensors:
            if tensor.dtype in _HALF:
                originals.append((tensor, tensor.data))
                tensor.data = tensor.data.float()
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data


@contextmanager
def _widened_during_calls(block: nn.Module) -> Iterator[None]:
    with ExitStack() as current_call:

        def widen(*_: Any) -> None:
            current_call.enter_context(_widened(_tensors_outside(block, set())))

        with (
            block.register_forward_pre_hook(widen),
            block.register_forward_hook(lambda *_: current_call.close()),
        ):
            yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    matmul, convolution = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        torch.backends.cudnn.allow_tf32 = convolution
