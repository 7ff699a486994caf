"""Repeat a call on inputs that it has never seen, so that remembering them gains nothing."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from ..contract.backend import Call
from ..models.tensors import copied, tensors_in

_MOST_BYTES = 2**30
_NUDGE = 0.03


class FreshCalls:
    """Each call gets new tensors, and new values in the first that holds floats."""

    def __init__(self, function: Callable[..., Any], inputs: Call) -> None:
        self._function, self._inputs = function, inputs
        self._most = max(2, _MOST_BYTES // max(1, sum(t.nbytes for t in tensors_in(inputs))))
        self._waiting: deque[Call] = deque()
        self._used: deque[Call] = deque()
        self._random = torch.Generator().manual_seed(0)

    def prepare(self, count: int) -> None:
        """Copying and freeing both stay outside the timed calls."""
        self._used.clear()
        while len(self._waiting) < min(count, self._most):
            self._waiting.append(self._nudged())

    def __call__(self) -> Any:
        call = (self._waiting or self._used).popleft()
        self._used.append(call)
        return self._function(*call.args, **call.kwargs)

    def _nudged(self) -> Call:
        call = copied(self._inputs)
        for tensor in tensors_in(call):
            if tensor.is_floating_point() and tensor.numel() > 1 and 0 not in tensor.stride():
                # Towards zero, so that values stay within their range.
                factors = 1 - _NUDGE * torch.rand(tensor.shape[-1], generator=self._random)
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(tensor.float() * factors.to(tensor.device))
                break
        return call
