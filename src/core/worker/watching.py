"""Watch a whole generation, for faults that no single call of a target shows."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ..models.capture import Recording, observing
from ..models.tensors import shapes_in, tensors_in
from .accuracy import relative_error
from .subject import Subject


class GenerationWatch:
    """A backend can touch components that are not targets, skip steps, or fail on just one."""

    def __init__(self, subjects: Sequence[Subject], step: Subject) -> None:
        self._subjects = subjects
        self._step = step
        self._steps = Recording()
        self._finite: list[tuple[str, torch.Tensor]] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            for subject in self._subjects:
                on_call = self._steps.add if subject is self._step else lambda _: None
                on_return = partial(self._note_output, subject.name)
                stack.enter_context(
                    observing(subject.module, subject.part.method, on_call, on_return)
                )
            yield

    def fault(self, limit: float) -> str | None:
        """`limit` is the error that the first step's inputs may have, against eager's."""
        name, eager = self._step.name, self._step.seen
        for target, finite in self._finite:
            if not finite:
                return f"{target} returned NaN or infinity in a generation"
        if self._steps.count != eager.count:
            return f"a generation called {name} {self._steps.count} times, and eager {eager.count}"
        first, expected = self._steps.calls[0], eager.calls[0]
        if shapes_in(first) != shapes_in(expected):
            return f"a generation gave {name} inputs of other shapes or dtypes than eager's"
        if (error := relative_error(tensors_in(first), tensors_in(expected))) > limit:
            return f"what runs before {name} is wrong: its inputs are {error:.3g} off eager's"
        return None

    def _note_output(self, name: str, output: Any) -> None:
        # Read later: waiting for each answer would slow the generation down.
        self._finite += [(name, tensor.isfinite().all()) for tensor in tensors_in(output)]
