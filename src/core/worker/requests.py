"""The requests that a backend is timed on: each new to it, and all with the same shapes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from ..contract.workload import Part, Workload, overrides
from .intercept import TargetCall, intercepting
from .record import input_leaves, signature_of

Request = Callable[[], Any]

_FIRST_NUMBER = 2  # `generate` and `generate_other` have the seeds before it
_TRIES_FOR_EACH = 5
_MORE_WORDS = (
    "seen from afar in the soft light of an early morning with long shadows on the ground and "
    "a few thin clouds high in the pale sky above while a light wind moves over the scene"
)
_EXTREME_LENGTHS = (4, 35)
# Around one middle, so that rows with few generations and with many time the same length.
_TIMED_LENGTHS = (20, 21, 19, 22, 18, 23, 17, 24, 16, 25, 15, 26)


@dataclass(frozen=True)
class RequestPlan:
    length_matters: bool = False
    """Whether a prompt's length changes the targets' shapes."""
    numbers: Sequence[int] = ()
    """If so, those of the requests that were seen to keep the shapes."""


def plan_requests(workload: Workload, parts: Sequence[Part], wanted: int) -> RequestPlan:
    """Call it while the model is eager: a tokenizer can split reordered words differently."""
    if not workload.has_prompt or not overrides(workload, "generate_with_longer_prompt"):
        return RequestPlan()

    def has_own_shapes(request: Request) -> bool:
        try:
            return _shapes_up_to_the_step(workload, parts, request) == own
        except ValueError:  # how pipelines refuse a prompt
            return False

    own = _shapes_up_to_the_step(workload, parts, workload.generate)
    if has_own_shapes(workload.generate_with_longer_prompt):
        return RequestPlan()
    candidates = islice(count(_FIRST_NUMBER), _TRIES_FOR_EACH * wanted)
    fitting = (number for number in candidates if has_own_shapes(workload.new_request(number)))
    return RequestPlan(length_matters=True, numbers=list(islice(fitting, wanted)))


class Requests:
    """Eager and every backend get the same ones, in the same order."""

    def __init__(self, workload: Workload, plan: RequestPlan) -> None:
        self.length_matters = plan.length_matters
        self.has_repeated_prompt = workload.has_prompt and not overrides(workload, "new_request")
        self._workload, self._vetted = workload, list(plan.numbers)
        self._numbers = count(max(plan.numbers, default=_FIRST_NUMBER - 1) + 1)

    @property
    def left(self) -> int | None:
        """How many more have a prompt of their own. None if there is no end to them."""
        return len(self._vetted) if self.length_matters else None

    def next(self) -> Request:
        if not self.length_matters:
            return self._workload.new_request(next(self._numbers))
        if self._vetted:
            return self._workload.new_request(self._vetted.pop(0))
        self.has_repeated_prompt = True
        return Workload.new_request(self._workload, next(self._numbers))

    def of_extreme_lengths(self) -> list[Request]:
        """A short one and a long one, for a backend to settle on."""
        return [*map(self._longer_by, _EXTREME_LENGTHS)]

    def of_new_lengths(self) -> list[Request]:
        return [*map(self._longer_by, _TIMED_LENGTHS)]

    def _longer_by(self, words: int) -> Request:
        more_words = " ".join(_MORE_WORDS.split()[:words])
        return self._workload.new_request(next(self._numbers), more_words)


class _ReachedStep(BaseException):
    """Not an `Exception`, which pipelines catch and log."""


def _shapes_up_to_the_step(
    workload: Workload, parts: Sequence[Part], request: Request
) -> list[object]:
    """With the whole numbers, which may be lengths too."""
    shapes: list[object] = []

    def handle(call: TargetCall) -> Any:
        numbers = [leaf for leaf in input_leaves(call.inputs).values() if isinstance(leaf, int)]
        shapes.append((signature_of(call.inputs), numbers))
        if call.name == workload.step:
            raise _ReachedStep
        return call.proceed()

    with suppress(_ReachedStep), intercepting(workload.pipeline, parts, handle):
        request()
    return shapes
