"""Run a model in float32, without changing its weights or holding a float32 copy of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ..models.precision import without_tf32
from ..models.tensors import map_tensors
from ..models.torch_private import tree_map

T = TypeVar("T")

_HALF = (torch.bfloat16, torch.float16)
_FLOAT32_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# What offloading and layerwise casting do to a weight, and questions that need no copy of it.
_NO_ARITHMETIC = {
    *("to", "cpu", "cuda", "detach", "pin_memory", "record_stream", "view", "__get__", "__set__"),
    *("size", "dim", "numel", "data_ptr", "is_floating_point", "is_complex", "is_pinned"),
    "_has_compatible_shallow_copy_type",
}
# These insist on the dtype that they write to, as in a static KV cache.
_STORES = {"index_copy_", "index_put_", "index_add_", "scatter_", "scatter_add_", "masked_scatter_"}


def in_float32(tree: T) -> T:
    widened: T = tree_map(_widened, tree)
    return widened


@contextmanager
def float32_arithmetic(device: torch.device) -> Iterator[None]:
    """Within this, a model that is given float32 inputs computes in true float32."""
    with without_tf32(), torch.autocast(device.type, enabled=False), _WidenOperands():
        yield


class _WidenOperands(TorchFunctionMode):
    """Widens each weight as it is used, wherever it is stored until then."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _NO_ARITHMETIC and (name != "to" or _is_narrow(args[0])):
            return func(*args, **kwargs)
        if name in ("half", "bfloat16"):
            return args[0].float()
        if name in _STORES and _is_narrow(args[0]):
            args, kwargs = map_tensors(partial(_as_stored_in, args[0]), (args, kwargs))
            return func(*args, **kwargs)
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        written = args[:1] if is_in_place else ()
        read, kwargs = in_float32((args[len(written) :], kwargs))
        if name == "scaled_dot_product_attention":  # the model may insist on a 16-bit kernel
            with sdpa_kernel(_FLOAT32_ATTENTION):
                return func(*read, **kwargs)
        return func(*written, *read, **kwargs)


def _is_narrow(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() < 4


def _as_stored_in(store: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(store.dtype) if tensor.is_floating_point() else tensor


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float32 if value in _HALF else value
    if not isinstance(value, torch.Tensor):
        return value
    if hasattr(value, "__tensor_flatten__") and _dequantises(value):
        return value.dequantize().float()
    return value.float() if value.dtype in _HALF else value


def _dequantises(tensor: torch.Tensor) -> bool:
    return type(tensor).dequantize is not torch.Tensor.dequantize
