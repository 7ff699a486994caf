"""Record the calls that modules receive while something runs."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..contract.backend import Call
from .tensors import copied, shapes_in

K = TypeVar("K")


@dataclass
class Recording:
    count: int = 0
    first_by_shape: dict[object, Call] = field(default_factory=dict)
    last: Call | None = None

    @property
    def calls(self) -> list[Call]:
        """The first call of each shape, then the last call if that is another one."""
        firsts = list(self.first_by_shape.values())
        is_new = self.last is not None and all(self.last is not first for first in firsts)
        return [*firsts, self.last] if self.last and is_new else firsts

    def add(self, call: Call) -> None:
        self.count += 1
        self.last = copied(call)
        self.first_by_shape.setdefault(shapes_in(call), self.last)


@contextmanager
def recording(sites: Mapping[K, tuple[Any, str]]) -> Iterator[dict[K, Recording]]:
    """Record the calls of each (module, method name)."""
    recordings = {key: Recording() for key in sites}
    with ExitStack() as stack:
        for key, (module, method) in sites.items():
            stack.enter_context(observing(module, method, recordings[key].add))
        yield recordings


@contextmanager
def observing(
    module: Any,
    method: str,
    on_call: Callable[[Call], None],
    on_return: Callable[[Any], None] = lambda _: None,
) -> Iterator[None]:
    def observe(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def observed(*args: Any, **kwargs: Any) -> Any:
            on_call(Call(args, kwargs))
            output = original(*args, **kwargs)
            on_return(output)
            return output

        return observed

    with wrapping(module, method, observe):
        yield


@contextmanager
def wrapping(module: Any, method: str, decorator: Callable[[Any], Any]) -> Iterator[None]:
    original = getattr(module, method)
    was_overridden = method in vars(module)
    setattr(module, method, decorator(original))
    try:
        yield
    finally:
        if was_overridden:
            setattr(module, method, original)
        else:
            delattr(module, method)
