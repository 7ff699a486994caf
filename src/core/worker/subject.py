"""One target under measurement: its example calls, and a way to call whatever now stands there."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from ..contract.backend import Call
from ..contract.workload import Part
from ..models.capture import Recording
from ..models.tensors import copied, describe, shapes_in, tensors_in


@dataclass(frozen=True)
class Subject:
    pipeline: Any
    part: Part
    seen: Recording
    """From the generation that is timed."""
    unseen: Recording
    """From other inputs, which the backend is never shown."""

    @property
    def name(self) -> str:
        return self.part.name

    @property
    def module(self) -> Any:
        return self.part.module(self.pipeline)

    @property
    def timed_call(self) -> Call:
        return self.seen.calls[0]

    @property
    def checked_calls(self) -> list[Call]:
        """One call of each shape, and one that differs in its values.

        A new shape would cost a recompile that the timed generation never pays.
        """
        calls = list(self.seen.first_by_shape.values())
        others = [*self.seen.calls[len(calls) :], *self.unseen.calls]
        familiar = [call for call in others if shapes_in(call) in self.seen.first_by_shape]
        return calls + familiar[-1:]

    def invoke(self, call: Call) -> Any:
        return self._callable()(*call.args, **call.kwargs)

    def repeatable(self, *calls: Call) -> Callable[[], Any]:
        """Makes the calls in turn, on copies of their arguments."""
        function, turns = self._callable(), cycle(copied(calls))

        def work() -> Any:
            args, kwargs = next(turns)
            return function(*args, **kwargs)

        return work

    def timed_work(self) -> Callable[[], Any]:
        """Successive calls get different inputs, so that remembering the last one gains nothing."""
        shape = shapes_in(self.timed_call)
        return self.repeatable(*(call for call in self.checked_calls if shapes_in(call) == shape))

    def input_shapes(self) -> dict[str, str]:
        args, kwargs = self.timed_call
        parameters = inspect.signature(getattr(self.module, self.part.method)).parameters.values()
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        positional = {names[i] if i < len(names) else str(i): arg for i, arg in enumerate(args)}
        return {
            name: ", ".join(map(describe, tensors))
            for name, value in (positional | kwargs).items()
            if (tensors := tensors_in(value))
        }

    def _callable(self) -> Any:
        # Calling the module, not its forward, runs its hooks as the pipeline's calls do.
        module, method = self.module, self.part.method
        return module if method == "forward" else getattr(module, method)
