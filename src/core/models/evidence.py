"""Find out how much of a module really runs compiled, whatever compiled it."""

import cProfile
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar, TypeVar

from torch import nn

T = TypeVar("T")


class LayerCounter:
    """Counts runs of the Python `forward` of a module's innermost layers.

    Compiled code makes none. A C profiler sees them without changing what runs, whereas hooks or
    a dispatch mode would make Dynamo compile again.
    """

    _profile: ClassVar[cProfile.Profile | None] = None

    def __init__(self, module: object) -> None:
        modules = module.modules() if isinstance(module, nn.Module) else ()
        kinds = {type(layer) for layer in modules if next(layer.children(), None) is None}
        # A scripted layer's class raises when it is asked for its `forward`.
        forwards = {inspect.unwrap(inspect.getattr_static(kind, "forward")) for kind in kinds}
        # A call that only passes through gives a compiler no graph, and so stays in Python.
        forwards.discard(nn.Identity.forward)
        self._code = {id(forward.__code__) for forward in forwards if inspect.isfunction(forward)}

    def count(self, work: Callable[[], object]) -> int:
        if profile := LayerCounter._profile:  # within another count; Python runs one profiler
            before = self._runs(profile)
            work()
            return self._runs(profile) - before
        profile = LayerCounter._profile = cProfile.Profile(builtins=False)
        try:
            profile.runcall(work)
        finally:
            LayerCounter._profile = None
        return self._runs(profile)

    def run(self, work: Callable[[], T]) -> tuple[T, int]:
        """What it returns, and its count."""
        results: list[T] = []
        runs = self.count(lambda: results.append(work()))
        return results[0], runs

    @classmethod
    @contextmanager
    def paused(cls) -> Iterator[None]:
        """For a stage's own checks, which are no part of a call's work."""
        if profile := cls._profile:
            profile.disable()
        try:
            yield
        finally:
            if profile:
                profile.enable()

    def _runs(self, profile: cProfile.Profile) -> int:
        return sum(entry.callcount for entry in profile.getstats() if id(entry.code) in self._code)
