"""Step in at each call that a pipeline makes of its targets, in the pipeline's own context."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from ..contract.backend import Call
from ..contract.workload import Part
from ..models.capture import replaced
from ..models.torch_private import call_site


@dataclass(frozen=True)
class TargetCall:
    name: str
    index: int
    """Among this target's calls in the generation."""
    inputs: Call
    within: str | None
    """The target that is calling this one, if any."""
    function: Callable[..., Any]
    """For extra calls of the target, which nothing intercepts."""
    proceed: Callable[[], Any]
    """Makes the pipeline's call."""


Handler = Callable[[TargetCall], Any]
"""Returns what the pipeline gets as the call's output."""


@contextmanager
def intercepting(pipeline: Any, parts: Sequence[Part], handler: Handler) -> Iterator[None]:
    """For one generation."""
    interceptor = _Interceptor(handler)
    with ExitStack() as stack:
        for part in parts:
            module = part.module(pipeline)
            attribute, function = call_site(module, part.method)
            stack.enter_context(replaced(module, attribute, interceptor.wrap(part.name, function)))
        yield


class _Interceptor:
    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._counts: Counter[str] = Counter()
        self._running: str | None = None
        self._is_in_handler = False

    def wrap(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function, updated=())
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            if self._is_in_handler or self._running == name:
                return function(*args, **kwargs)
            index, within = self._counts[name], self._running
            self._counts[name] += 1

            def proceed() -> Any:
                self._running, self._is_in_handler = name, False
                try:
                    return function(*args, **kwargs)
                finally:
                    self._running, self._is_in_handler = within, True

            self._is_in_handler = True
            try:
                call = TargetCall(name, index, Call(args, kwargs), within, function, proceed)
                return self._handler(call)
            finally:
                self._is_in_handler = False

        return intercepted
