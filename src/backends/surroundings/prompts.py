"""Encode prompts without the work that a pipeline never reads.

Its own `encode_prompt` still runs, and gets NaN for whatever an encoder left out. The first call
finds by trial how much can be left out. Should a NaN ever reach the embeddings, as when a request
asks for a later layer, that is found out anew before the call returns.
"""

import bisect
import functools
import inspect
import pickle
import random
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from ... import Call
from ...toolkit.models import tensors_in
from ...toolkit.pipelines.parts import text_components
from .encoder import Encoder, Reach, Run, layers_of
from .execution_device import execution_device_override

Runs = Mapping[Encoder, Run]

_MARK = "_bench_encoders"
_METHODS = ("encode_prompt", "_encode_prompt")
_ROUNDINGS = 8
"""By so many of its dtype's, and no more, an embedding may move with the length of its padding."""
_LEAST_TOLERANCE = 1e-4
_HAS_NAN = object()


def encode_only_what_is_read(
    pipeline: Any, spared: Collection[nn.Module], notes: dict[str, Any]
) -> None:
    """Its calls keep `notes` up to date, by the name of each encoder."""
    kind = type(pipeline)
    method = next((name for name in _METHODS if _has_method(kind, name)), None)
    names = [
        name
        for name in text_components(vars(pipeline))
        if (model := vars(pipeline)[name]) not in spared and layers_of(model)
    ]
    if method and names and _MARK not in vars(pipeline):
        vars(pipeline)[_MARK] = _Encoders(names, notes)
        # On a class, so that a copy of the pipeline encodes with its own parts.
        members = {"__module__": kind.__module__, method: _encode_prompt_override(kind, method)}
        pipeline.__class__ = type(kind.__name__, (kind,), members | execution_device_override(kind))


class _Encoders:
    """A pipeline's. It keeps none alive, and takes its marks off them when it goes."""

    def __init__(self, names: Collection[str], notes: dict[str, Any]) -> None:
        self._names, self._notes, self._marked = names, notes, weakref.WeakSet[Encoder]()
        weakref.finalize(self, _release, self._marked)

    def of(self, pipeline: Any) -> list[Encoder]:
        """In one order, or two threads could each wait for the other's."""
        found = set()
        for name in self._names:
            if encoder := Encoder.of(name, getattr(pipeline, name, None), user=self):
                found.add(encoder)
                self._marked.add(encoder)
                self._notes[name] = encoder.notes
        return sorted(found, key=id)


def _release(encoders: Iterable[Encoder]) -> None:
    for encoder in encoders:
        encoder.release()


def _has_method(kind: type, name: str) -> bool:
    return inspect.isfunction(inspect.getattr_static(kind, name, None))


def _encode_prompt_override(kind: type, method: str) -> Callable[..., Any]:
    @functools.wraps(getattr(kind, method))
    def encode_prompt(pipeline: Any, *args: Any, **kwargs: Any) -> Any:
        own = functools.partial(getattr(kind, method), pipeline)
        known = None if torch.is_grad_enabled() else vars(pipeline).get(_MARK)
        with ExitStack() as stack:
            usable = known.of(pipeline) if known else ()
            if encoders := [each for each in usable if stack.enter_context(each.held())]:
                return _Request(pipeline, kind, encoders, own, Call(args, kwargs)).encode()
        return own(*args, **kwargs)

    return encode_prompt


class _Request:
    def __init__(
        self,
        pipeline: Any,
        kind: type,
        encoders: Collection[Encoder],
        own: Callable[..., Any],
        call: Call,
    ) -> None:
        self._pipeline, self._kind, self._encoders = pipeline, kind, encoders
        self._own, self._call = own, call
        self._scalings = [(now, dict(now)) for each in encoders for now in each.lora_scalings]

    def encode(self) -> Any:
        runs, state = self._as_known(), _random_state()
        try:
            result = self._run(runs)
        except Exception:
            if not _is_partial(runs):
                raise
        else:
            is_new = any(run.calls and self._kind not in e.reaches for e, run in runs.items())
            has_other_use = any(run.has_other_use for run in runs.values())
            can_learn = is_new and not has_other_use and _random_state() == state
            if not (can_learn or (_is_partial(runs) and self._has_nan(result))):
                return result
        self._learn([encoder for encoder, run in runs.items() if run.calls])
        return self._run(self._as_known())

    def _as_known(self) -> Runs:
        return {each: Run(each.reaches.get(self._kind), has_graphs=True) for each in self._encoders}

    def _run(self, runs: Runs) -> Any:
        """As if it were the first. Some pipelines rewrite their lists, or leave LoRAs scaled."""
        args, kwargs = tree_map(lambda leaf: leaf, self._call)
        for scaling, at_first in self._scalings:
            scaling.update(at_first)
        with ExitStack() as stack:
            for encoder, run in runs.items():
                stack.enter_context(encoder.running(run))
            return self._own(*args, **kwargs)

    def _has_nan(self, result: Any) -> bool:
        """A pipeline may also leave embeddings in its attributes."""
        attributes = [each for each in vars(self._pipeline).values() if isinstance(each, Tensor)]
        return any(each.isnan().any() for each in tensors_in((result, attributes)))

    def _learn(self, encoders: Collection[Encoder]) -> None:
        """The trials take the layers' outputs from one real run, and so cost little."""
        real = {encoder: Run(None, outputs={}) for encoder in encoders}
        expected = self._run(real)
        is_plain = all(isinstance(x, Tensor | int | str | NoneType) for x in tree_leaves(expected))

        def trial(encoder: Encoder, run: Run) -> Any:
            others = {each: Run(each.whole, own.outputs) for each, own in real.items()}
            try:
                result = self._run(others | {encoder: run})
            except Exception as error:
                return error.with_traceback(None)
            return _HAS_NAN if self._has_nan(result) else result

        for encoder, run in real.items():
            found = _reach_of(encoder, run, expected, functools.partial(trial, encoder))
            if found and (earlier := encoder.reaches.get(self._kind)):  # requests may alternate
                found = Reach(max(found.depth, earlier.depth), found.padding or earlier.padding)
            encoder.reaches[self._kind] = found if is_plain else None
            encoder.follow_changes()  # transformers adds its hooks in the first call


def _is_partial(runs: Runs) -> bool:
    return any(run.calls and run.reach not in (None, each.whole) for each, run in runs.items())


def _random_state() -> object:
    """Trials would use up the numbers of a pipeline that draws some, as for wildcards."""
    return random.getstate(), pickle.dumps((np.random.get_state(), torch.get_rng_state().numpy()))


def _reach_of(
    encoder: Encoder, real: Run, expected: Any, trial: Callable[[Run], Any]
) -> Reach | None:
    """None if the result does not show what the encoder computed, as where it was remembered."""

    def up_to(depth: int) -> Any:
        return trial(Run(Reach(depth, padding=True), real.outputs))

    most, of_nothing = encoder.whole.depth, up_to(0)
    if _is_near(of_nothing, expected) or not _is_near(up_to(most), expected):
        return None
    if of_nothing is not _HAS_NAN:  # it would hide that a later request reads more
        return encoder.whole
    depth = bisect.bisect_left(range(most), True, 1, key=lambda n: _is_near(up_to(n), expected))
    first, second = (Run(Reach(depth, padding=False), filler=token) for token in (0, 1))
    unpadded = trial(first)
    is_unread = first.has_filled and _is_near(unpadded, expected, _ROUNDINGS)
    return Reach(depth, padding=not (is_unread and _is_near(trial(second), unpadded)))


def _is_near(result: Any, expected: Any, roundings: int = 0) -> bool:
    def is_near(got: Any, wanted: Any) -> bool:
        if not (isinstance(got, Tensor) and isinstance(wanted, Tensor)):
            return type(got) is type(wanted) and bool(got == wanted)
        if got.shape != wanted.shape or not (roundings and got.is_floating_point()):
            return torch.equal(got, wanted)
        tolerance = max(roundings * torch.finfo(got.dtype).eps, _LEAST_TOLERANCE)
        return bool((got.float() - wanted.float()).norm() <= tolerance * wanted.float().norm())

    leaves = tree_leaves(result), tree_leaves(expected)
    return len(leaves[0]) == len(leaves[1]) and all(map(is_near, *leaves))
