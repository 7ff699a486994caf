"""Put another function in place of `scaled_dot_product_attention`, for one thread and a while."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn import functional

Attend = Callable[..., Tensor]

torch_attention = functional.scaled_dot_product_attention


class _Patch(threading.local):
    """torch's function is replaced while any thread needs that. Each has its own choice."""

    lock, replaced, threads = threading.Lock(), torch_attention, 0

    def __init__(self) -> None:
        # Not a default on the class, for which Dynamo's guard would miss a thread's own value.
        self.attention: Attend | None = None


_patch = _Patch()


def _patched(*args: Any, **kwargs: Any) -> Tensor:
    return (_patch.attention or _Patch.replaced)(*args, **kwargs)


@contextmanager
def in_place_of_torchs(attention: Attend) -> Iterator[None]:
    before, _patch.attention = _patch.attention, attention
    with _Patch.lock:
        if not _Patch.threads:
            # To other threads nothing has changed, so their guards look through it.
            _Patch.replaced = vars(_patched)["replaces"] = functional.scaled_dot_product_attention
            functional.scaled_dot_product_attention = _patched
        _Patch.threads += 1
    try:
        yield
    finally:
        _patch.attention = before
        with _Patch.lock:
            _Patch.threads -= 1
            if not _Patch.threads:
                functional.scaled_dot_product_attention = _Patch.replaced


def is_torchs_or_ours(attention: Attend) -> bool:
    """Any other is a user's, which must get every call."""
    return inspect.isbuiltin(attention) or hasattr(attention, "kernel")


def attention_of_this_thread() -> Attend:
    """A stage's, a user's replacement, or torch's own."""
    function = functional.scaled_dot_product_attention
    return _patch.attention or (_Patch.replaced if function is _patched else function)
