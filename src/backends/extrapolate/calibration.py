"""Choose the steps to run, and how to guess the others, for one model and one number of steps."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import Any, get_args

import torch
from torch import Tensor

from ... import Call, Unsupported
from ...toolkit.models import tensors_in
from . import ExtrapolateOptions, Method, latest_computed, spread_by, usual_schedule
from .branch import Branch
from .history import Begin, History
from .noise import NoiseLevels

Judge = Callable[[ExtrapolateOptions, Begin], float]

_FITTED = "fitted"
_TYPICAL_KEEP = 0.35
_DECAYS = (3, 1, 6, 9)
"""An early error may grow. It counts e to this power times as much as a late one."""
_LEAST_NEED = 0.2
_VALUES_KEPT = 2**14


def fit(
    options: ExtrapolateOptions, strengths: Sequence[Mapping[str, Any]], judge: Judge
) -> list[dict[str, Any]]:
    """Where a line misses the model is measured. How much that matters is found by trying."""
    survey = _Survey()
    judge(replace(options, keep=1, method="linear"), survey.begin)
    wanted = [replace(options, **each) for each in strengths]
    typical = min(wanted, key=lambda each: abs((each.keep or 1) - _TYPICAL_KEEP))

    def choice(of: ExtrapolateOptions, way: str, decay: float | None) -> dict[str, Any]:
        schedule = survey.schedule(of.count_of(len(survey.lengths)), decay)
        how = {"weights": survey.weights(schedule)} if way == _FITTED else {"method": way}
        return {"schedule": schedule, **how}

    @cache
    def quality(way: str, decay: float | None) -> float:
        try:
            return judge(replace(typical, **choice(typical, way, decay)), History)
        except Unsupported:  # such as weights, under a scheduler that adds noise
            return -math.inf

    way = max((*get_args(Method), _FITTED), key=lambda each: quality(each, _DECAYS[0]))
    decay = max((None, *_DECAYS), key=lambda each: quality(way, each))
    return [choice(each, way, decay) for each in wanted]


class _Survey:
    """Of generations in which every step is computed."""

    def __init__(self) -> None:
        self.lengths: list[float] = []
        self._misses: dict[int, list[float]] = defaultdict(list)
        """By step, how far a guess from the two before it would have moved the sample."""
        self._outputs: dict[tuple[Branch, int], dict[int, Tensor]] = defaultdict(dict)

    def begin(self, noise: NoiseLevels, first: int, options: ExtrapolateOptions) -> History:
        self.lengths, note = noise.lengths[first:], self._note

        class Watched(History):
            def add(self, branch: Branch, call: Call, output: Any) -> Any:
                if branch.is_denoiser:
                    guess = branch.guess(self.step, call, {}) if branch.can_guess else None
                    note(branch, self.step - first, output, guess)
                return super().add(branch, call, output)

        return Watched(noise, first, options)

    def schedule(self, count: int, decay: float | None) -> str:
        steps = len(self.lengths)
        if decay is None:
            return usual_schedule(steps, count)
        means = {step: fmean(each) for step, each in self._misses.items()}
        worst = max(means.values(), default=1)  # for a step with nothing before it to guess from
        misses = (means.get(n, worst) * math.exp(-decay * n / steps) for n in range(steps))
        # Over a gap of n steps, a line's error adds up to about n cubed.
        needs = [each ** (1 / 3) for each in misses]
        least = _LEAST_NEED * fmean(needs) or 1
        return spread_by([max(each, least) for each in needs], count)

    def weights(self, schedule: str) -> list[list[float]]:
        """By least squares. Each step also makes up for what the steps before it have missed."""
        outputs, rows = self._table(), []
        owed = torch.zeros_like(outputs[0])
        for step, length in enumerate(self.lengths):
            known = outputs[latest_computed(schedule, step)]
            wanted = outputs[step] + (owed / length if length else 0)
            usable = (known.sum(0) + wanted).isfinite()
            fitted = torch.linalg.lstsq(known.T[usable], wanted[usable, None], driver="gelsd")
            weights = fitted.solution.flatten().round(decimals=4)
            rows.append(weights.tolist() if usable.any() else [])
            owed = ((wanted - weights @ known) * length).nan_to_num(0)
        return rows

    def _note(self, branch: Branch, step: int, output: Any, guess: Any) -> None:
        values = _flat(output)
        stride = len(values) // _VALUES_KEPT | 1  # odd, so that it meets every channel and column
        self._outputs[branch, len(values)][step] = values[::stride].cpu().double()
        if guess is not None:
            self._misses[step].append(values.dist(_flat(guess)).item() * self.lengths[step])

    def _table(self) -> Tensor:
        """A row for each step, with the branches side by side. NaN where one was not called."""
        columns = []
        for by_step in self._outputs.values():
            absent = torch.full_like(next(iter(by_step.values())), torch.nan)
            columns.append(torch.stack([by_step.get(n, absent) for n in range(len(self.lengths))]))
        return torch.cat(columns, dim=1)


def _flat(output: Any) -> Tensor:
    return torch.cat([each.flatten().float() for each in tensors_in(output)])
