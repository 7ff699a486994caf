"""Notice by their values that a call's tensors do not go on from the last call's."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...toolkit.generations import pipeline_call
from .noise import NoiseLevels

_UNRELATED = 1.2
"""A distance, over the sample's own length. Between two draws of noise it is 1.41."""
_MOST_SPEED_UP = 4
_ROUNDING = 0.05


class EditWatch:
    """Comparing waits for the GPU, so it goes on only while someone may edit between the steps.

    A pipeline that moves its tiles by itself shows that in its second step.
    """

    def __init__(self, noise: NoiseLevels) -> None:
        self._noise, self._expects_edits, self._has_stopped = noise, _has_outside_code(), False
        self._last: dict[str, Tensor] = {}
        self._level = 0.0
        self._constant: set[str] | None = None
        self._speeds: Tensor | None = None
        """For each picture, how far its sample last moved for a unit of the noise level."""

    def sees_edit(self, step: int, leaves: Mapping[str, Any]) -> bool:
        if self._has_stopped:
            return False
        now = {
            k: v.detach().clone() for k, v in leaves.items() if torch.is_tensor(v) and v.ndim > 1
        }
        last, self._last = self._last, now
        length, self._level = abs(self._noise.levels[step] - self._level), self._noise.levels[step]
        if {k: v.shape for k, v in last.items()} != {k: v.shape for k, v in now.items()}:
            self._constant = self._speeds = None
            return False
        sample = next((name for name, each in now.items() if each.ndim > 2), None)
        was_constant = self._constant or set()
        self._constant = {k for k in now if k != sample and torch.equal(now[k], last[k])}
        is_edited = bool(was_constant - self._constant)
        if sample and not self._noise.is_stochastic:
            is_edited |= self._has_jumped(last[sample], now[sample], length)
        self._expects_edits |= is_edited
        if not self._expects_edits:
            self._has_stopped, self._last = True, {}
        return is_edited

    def _has_jumped(self, last: Tensor, now: Tensor, length: float) -> bool:
        last, now = last.flatten(1).float(), now.flatten(1).float()
        distances, sizes = (now - last).norm(dim=1), last.norm(dim=1).maximum(now.norm(dim=1))
        limits = _UNRELATED * sizes
        if self._speeds is not None:
            limits = limits.minimum(_MOST_SPEED_UP * self._speeds * length + _ROUNDING * sizes)
        has_jumped = bool((distances > limits).any())
        # A jump says nothing of the speed, which is usually about the sample's length.
        self._speeds = distances / length if length and not has_jumped else sizes
        return has_jumped


def _has_outside_code() -> bool:
    """A user's own loop, or a callback."""
    caller = pipeline_call()
    return not caller or any(callable(v) for k, v in caller.variables.items() if "callback" in k)
