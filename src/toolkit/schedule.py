"""Find the step of a scheduler's timesteps that a call of the denoiser belongs to."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ..core.contract.backend import Call
from .models import forward_parameters

_NAMES = ("timestep", "timesteps", "t", "timestep_ratio", "sigma", "time")
_TRAINING_STEPS = 1000


def takes_a_timestep(model: nn.Module) -> bool:
    return any(name in _NAMES for name in forward_parameters(model))


def timestep_reader(model: nn.Module | None) -> Callable[[Call], Any]:
    """A function that picks the timestep from a call of `model`, or None if it has none."""
    parameters = [] if model is None else forward_parameters(model)

    def read(call: Call) -> Any:
        given = dict(zip(parameters, call.args, strict=False)) | call.kwargs
        return next((given[name] for name in _NAMES if name in given), None)

    return read


class Schedule:
    """One generation's timesteps, and how far it has come. It may begin at any of them."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self.source = scheduler, scheduler.timesteps
        self.index: int | None = None
        self.steps_taken = 0
        self._value: float | None = None

    @cached_property
    def timesteps(self) -> list[float]:
        return _on_host(self.source)

    @cached_property
    def sigmas(self) -> list[float]:
        return _on_host(getattr(self.scheduler, "sigmas", ()))

    @property
    def is_finished(self) -> bool:
        return self.index is not None and self._next_index() >= len(self.source)

    def advance(self, timestep: Any) -> bool:
        """Move to a call's step, if that can be told.

        Reading a timestep waits for the GPU, so the scheduler's own count comes first.
        """
        index = getattr(self.scheduler, "step_index", None)
        if index is None:
            if timestep is None:
                return False
            index = self._index_of(timestep)
        if index != self.index:
            self.index, self.steps_taken = index, self.steps_taken + 1
        return True

    def advance_in_order(self, timestep: Any) -> bool:
        """Also whether the call has the timestep of this step or of the next."""
        first, last = 0, len(self.source)
        if self.index is not None:
            first, last = self.index, self._next_index()
        if timestep is None or not self.advance(timestep):
            return False
        index = self.index or 0
        has_its_timestep = self._nearest(timestep, range(index, index + 1)) is not None
        return has_its_timestep and first <= index <= last

    def _next_index(self) -> int:
        """Schedulers of the second order list a timestep twice."""
        index, timesteps = self.index or 0, self.timesteps
        later = (i for i in range(index + 1, len(timesteps)) if timesteps[i] != timesteps[index])
        return next(later, len(timesteps))

    def _index_of(self, timestep: Any) -> int:
        before, self._value = self._value, _largest(timestep)
        if self.index is None and getattr(self.scheduler, "begin_index", None) is not None:
            return int(self.scheduler.begin_index)
        if self.index is not None and self._value == before:
            return self.index
        start = 0 if self.index is None else self.index + 1
        # An earlier one begins another pass, as for a second picture or after an inversion.
        for indices in (range(start, len(self.source)), range(start)):
            if (found := self._nearest(timestep, indices)) is not None:
                return found
        return start

    def _nearest(self, timestep: Any, indices: range) -> int | None:
        """Models take a timestep as it is, as a fraction, or as a fraction that rises."""
        value, dtype = _largest(timestep), torch.as_tensor(timestep).dtype
        readings = (value, value * _TRAINING_STEPS, (1 - value) * _TRAINING_STEPS)
        rounding = torch.finfo(dtype).eps * _TRAINING_STEPS + 0.01 if dtype.is_floating_point else 1
        errors = {
            index: min(abs(reading - self.timesteps[index]) for reading in readings)
            for index in indices
            if index < len(self.source)
        }
        close = (index for index, error in errors.items() if error <= rounding)
        return min(close, key=errors.__getitem__, default=None)


def _largest(timestep: Any) -> float:
    """Tokens that only condition a video have the timestep 0."""
    return float(torch.as_tensor(timestep).max())


def _on_host(values: Any) -> list[float]:
    return [float(each) for each in (values.tolist() if hasattr(values, "tolist") else values)]
