"""On unchanged inputs, a step that a cache skips must give what the computed step gave."""

import copy
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.contract.backend import Call
from ..core.errors import BenchError, summarise
from .hooks import observing_under_hooks
from .models import LayerCounter, copied, map_tensors, named_leaves, tensors_in

# A right cache only rounds. The wrong ones that are known are 0.2 or more off.
_LIMIT, _LIMIT_IN_16_BITS = 0.02, 0.05
_FAINT = 0.5
_CRASHES = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)

_one_at_a_time = threading.RLock()  # the compiler's stance belongs to the process


class Fault(NamedTuple):
    verb: str
    detail: str
    cause: Exception | None = None


def kind_of(call: Call) -> object:
    """Which arguments it has, and its switches. Sizes and the lengths of lists do not count."""
    return frozenset(
        (re.sub(r"(?<=\w\.)\d+", "", path), leaf if isinstance(leaf, bool | str) else None)
        for path, leaf in named_leaves({**dict(enumerate(call.args)), **call.kwargs}).items()
        if leaf is not None
    )


def find_fault(
    run: Callable[[int, Call], Any], call: Call, skippable: Sequence[nn.Module], warm_up_steps: int
) -> Fault | None:
    """Has `run(step, call)` repeat a call until it skips a layer. Nothing is compiled for it."""
    runs: list[None] = []
    with _one_at_a_time, ExitStack() as stack, torch.no_grad(), LayerCounter.paused():
        if hasattr(torch.compiler, "set_stance"):  # from torch 2.6, which our Inductor needs too
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for layer in dict.fromkeys(skippable):
            stack.enter_context(observing_under_hooks(layer, lambda _: runs.append(None)))
        call = map_tensors(_amplified, call)
        try:
            computed, full = copied(run(0, _fresh(call))), len(runs)
            for step in range(1, warm_up_steps + 2):
                runs.clear()
                output = run(step, _fresh(call))
                if len(runs) < full:
                    return _difference(output, computed)
        except _CRASHES as error:
            if isinstance(error, BenchError | torch.cuda.OutOfMemoryError):
                raise
            return Fault("fails on this call of", summarise(error), error)
    return Fault("can skip nothing in", "with these options it computes even an unchanged step")


def _amplified(tensor: Tensor) -> Tensor:
    """An input that is faint now, as a ControlNet's is before it sets in, may be strong later."""
    if tensor.ndim < 3 or not tensor.is_floating_point():
        return tensor
    if tensor.float().square().mean().sqrt() >= _FAINT:
        return tensor
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return tensor + noise.to(tensor)


def _fresh(call: Call) -> Call:
    """A model may write to its arguments, as it does to a store of keys and values."""
    pairs = zip(tensors_in(call), tensors_in(copied(call)), strict=True)
    return copy.deepcopy(call, {id(tensor): own for tensor, own in pairs})


def _difference(skipped: Any, computed: Any) -> Fault | None:
    """Each output by itself, so that a video cannot hide its sound."""
    outputs = named_leaves(skipped)
    for name, expected in named_leaves(computed).items():
        if not isinstance(expected, Tensor):
            continue
        got, which = outputs.get(name), f"output {name}".strip()
        if not isinstance(got, Tensor) or got.shape != expected.shape:
            return Fault("is wrong for this call of", f"a skipped step's {which} has another shape")
        values, reference = got.float().nan_to_num(0, 0, 0), expected.float().nan_to_num(0, 0, 0)
        error = float((values - reference).norm() / reference.norm().clamp(min=1e-30))
        if error > (_LIMIT if expected.element_size() > 2 else _LIMIT_IN_16_BITS):
            detail = f"on the same inputs, a skipped step's {which} is {error:.2g} off"
            return Fault("is wrong for this call of", detail)
    return None
