"""Record the calls that modules receive while something runs."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from ..contract.backend import Call
from .precision import autocast_dtype
from .tensors import copied, shapes_in

K = TypeVar("K")

_is_outside = ContextVar("is_outside", default=False)


@dataclass
class Recording:
    count: int = 0
    first_by_shape: dict[object, Call] = field(default_factory=dict)
    last: Call | None = None
    autocast: dict[str, torch.dtype | None] = field(default_factory=dict)
    """By type of device, during the last call."""

    @property
    def calls(self) -> list[Call]:
        """The first call of each shape, then the last call if that is another one."""
        firsts = list(self.first_by_shape.values())
        is_new = self.last is not None and all(self.last is not first for first in firsts)
        return [*firsts, self.last] if self.last and is_new else firsts

    def add(self, call: Call) -> None:
        self.count += 1
        self.last = copied(call)
        self.autocast = {device: autocast_dtype(device) for device in ("cpu", "cuda")}
        self.first_by_shape.setdefault(shapes_in(call), self.last)


@contextmanager
def recording(
    sites: Mapping[K, tuple[Any, str]], order: list[K] | None = None
) -> Iterator[dict[K, Recording]]:
    """Record the calls of each (module, method name). `order` gets the key of each call."""
    recordings = {key: Recording() for key in sites}

    def add(key: K, call: Call) -> None:
        recordings[key].add(call)
        if order is not None:
            order.append(key)

    with ExitStack() as stack:
        for key, (module, method) in sites.items():
            stack.enter_context(observing(module, method, functools.partial(add, key)))
        yield recordings


@contextmanager
def observing(module: Any, method: str, on_call: Callable[[Call], None]) -> Iterator[None]:
    original = getattr(module, method)

    @functools.wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        on_call(Call(args, kwargs))
        return original(*args, **kwargs)

    with replaced(module, method, observed):
        yield


@contextmanager
def outside_generations() -> Iterator[None]:
    """For recorded calls: each is a generation, so that no cache skips it or builds on it later."""
    token = _is_outside.set(True)
    try:
        yield
    finally:
        _is_outside.reset(token)


def is_outside_generations() -> bool:
    return _is_outside.get()


def is_replaced(layer: Any, method: str) -> bool:
    """accelerate's and diffusers' hooks replace `forward`. Removing one leaves the bound method."""
    own = vars(layer).get(method)
    return own is not None and getattr(own, "__func__", None) is not getattr(type(layer), method)


def is_observer(method: Any) -> bool:
    return getattr(method, "is_observer", False) is True


@contextmanager
def replaced(module: Any, attribute: str, value: Any) -> Iterator[None]:
    """`value` wraps the method and leaves its result alone, so the guard looks through it."""
    value.is_observer = True
    # Not `setattr`, which torch.compile's wrapper would pass on to the module within.
    attributes = vars(module)
    original = {attribute: attributes[attribute]} if attribute in attributes else {}
    attributes[attribute] = value
    try:
        yield
    finally:
        del attributes[attribute]
        attributes.update(original)
