"""Encode prompts without the work that a pipeline never reads.

Its own `encode_prompt` still runs, and gets NaN for whatever an encoder left out. The first call
finds by trial how much can be left out. Should a NaN ever reach the embeddings, as when a request
asks for a later layer, that is found out anew before the call returns.
"""

import bisect
import functools
import inspect
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from ...toolkit.models import copied, is_adapter, tensors_in
from .encoder import Encoder, Reach, Run, layers_of

Runs = Mapping[Encoder, Run]

_MARK = "_bench_encoders"
_METHODS = ("encode_prompt", "_encode_prompt")
_ROUNDINGS = 8
"""By so many of its dtype's, and no more, an embedding may move with the length of its padding."""
_LEAST_TOLERANCE = 1e-4


def encode_only_what_is_read(
    pipeline: Any, spared: Collection[nn.Module], notes: dict[str, Any]
) -> None:
    """Its calls keep `notes` up to date, by the name of each encoder."""
    kind = type(pipeline)
    method = next((name for name in _METHODS if _has_method(kind, name)), None)
    names = [
        name
        for name, model in vars(pipeline).items()
        if name.startswith("text_encoder") and model not in spared and layers_of(model)
    ]
    if method and names and _MARK not in vars(pipeline):
        vars(pipeline)[_MARK] = _Encoders(names, notes)
        # On a class, so that a copy of the pipeline encodes with its own parts.
        members = {"__module__": kind.__module__, method: _sparing(getattr(kind, method), kind)}
        pipeline.__class__ = type(kind.__name__, (kind,), members)


class _Encoders:
    """A pipeline's. It keeps none alive, and takes its marks off them when it goes."""

    def __init__(self, names: Collection[str], notes: dict[str, Any]) -> None:
        self._names, self._notes, self._marked = names, notes, weakref.WeakSet[Encoder]()
        weakref.finalize(self, _release, self._marked)

    def of(self, pipeline: Any) -> list[Encoder]:
        """In one order, or two threads could each wait for the other's."""
        found = set()
        for name in self._names:
            if isinstance(model := getattr(pipeline, name, None), nn.Module):
                found.add(encoder := Encoder.of(name, model, user=self))
                self._marked.add(encoder)
                self._notes[name] = encoder.notes
        return sorted(found, key=id)


def _release(encoders: Iterable[Encoder]) -> None:
    for encoder in encoders:
        encoder.release()


def _has_method(kind: type, name: str) -> bool:
    return inspect.isfunction(inspect.getattr_static(kind, name, None))


def _sparing(own: Callable[..., Any], kind: type) -> Callable[..., Any]:
    @functools.wraps(own)
    def encode_prompt(pipeline: Any, *args: Any, **kwargs: Any) -> Any:
        known = None if torch.is_grad_enabled() else vars(pipeline).get(_MARK)
        with ExitStack() as stack:
            usable = known.of(pipeline) if known else ()
            encoders = [each for each in usable if stack.enter_context(each.held())]
            if not encoders:
                return own(pipeline, *args, **kwargs)
            return _Request(pipeline, kind, own, args, kwargs).encode(encoders)

    return encode_prompt


class _Request:
    def __init__(
        self, pipeline: Any, kind: type, own: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        self._pipeline, self._kind, self._own = pipeline, kind, own
        self._arguments = args, kwargs

    def encode(self, encoders: Collection[Encoder]) -> Any:
        runs = self._as_known(encoders)
        result = self._run(runs)
        called = {encoder: run for encoder, run in runs.items() if run.calls}
        is_partial = any(run.reach not in (None, each.whole) for each, run in called.items())
        is_new = any(self._kind not in encoder.reaches for encoder in called)
        can_repeat = not any(run.has_other_use for run in runs.values())
        if not ((is_partial and self._has_nan(result)) or (is_new and can_repeat)):
            return result
        self._learn(called)
        return self._run(self._as_known(encoders))

    def _as_known(self, encoders: Collection[Encoder]) -> Runs:
        return {each: Run(each.reaches.get(self._kind), has_graphs=True) for each in encoders}

    def _run(self, runs: Runs) -> Any:
        args, kwargs = tree_map(lambda leaf: leaf, self._arguments)  # Z-Image rewrites its lists
        with ExitStack() as stack:
            for encoder, run in runs.items():
                stack.enter_context(encoder.running(run))
            return self._own(self._pipeline, *args, **kwargs)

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
            return self._tried(others | {encoder: run})

        for encoder, run in real.items():
            found = _reach_of(encoder, run, expected, functools.partial(trial, encoder))
            if found and (earlier := encoder.reaches.get(self._kind)):  # requests may alternate
                found = Reach(max(found.depth, earlier.depth), found.padding or earlier.padding)
            encoder.reaches[self._kind] = found if is_plain else None

    def _tried(self, runs: Runs) -> Any:
        """None if it fails. The pipeline may then have left its LoRAs scaled."""
        adapters: list[Any] = [m for each in runs for m in each.model.modules() if is_adapter(m)]
        scalings = {each: copied(each.scaling) for each in adapters if hasattr(each, "scaling")}
        try:
            result = self._run(runs)
        except Exception:
            return None
        finally:
            for adapter, scaling in scalings.items():
                adapter.scaling.update(scaling)
        return None if self._has_nan(result) else result


def _reach_of(
    encoder: Encoder, real: Run, expected: Any, trial: Callable[[Run], Any]
) -> Reach | None:
    """None if the result does not show what the encoder computed, as where it was remembered."""

    def suffices(depth: int) -> bool:
        return _is_near(trial(Run(Reach(depth, padding=True), real.outputs)), expected)

    most = encoder.whole.depth
    if suffices(0) or not suffices(most):
        return None
    depth = bisect.bisect_left(range(most), True, lo=1, key=suffices)
    first = trial(unpadded := Run(Reach(depth, padding=False)))
    is_unread = _is_near(first, expected, _ROUNDINGS) and _is_near(
        trial(replace(unpadded, filler=1, calls=0)), first
    )
    return Reach(depth, padding=not is_unread)


def _is_near(result: Any, expected: Any, roundings: int = 0) -> bool:
    def is_near(got: Any, wanted: Any) -> bool:
        if not (isinstance(got, Tensor) and isinstance(wanted, Tensor)):
            return type(got) is type(wanted) and bool(got == wanted)
        if got.shape != wanted.shape or not (roundings and got.is_floating_point()):
            return torch.equal(got, wanted)
        tolerance = max(roundings * torch.finfo(got.dtype).eps, _LEAST_TOLERANCE)
        return bool((got.float() - wanted.float()).norm() <= tolerance * wanted.float().norm())

    leaves = tree_leaves(result), tree_leaves(expected)
    return result is not None and len(leaves[0]) == len(leaves[1]) and all(map(is_near, *leaves))
