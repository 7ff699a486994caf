"""Choose the steps to run, and the method, for one model and one number of steps."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import Any, get_args

from ... import Call
from ...toolkit.models import tensors_in
from . import ExtrapolateOptions, Method, spread_by, usual_schedule
from .branch import Branch
from .history import Begin, History
from .noise import NoiseLevels

_TYPICAL_KEEP = 0.35
_DECAYS = (1, 3, 6, 9)
"""An early error may grow. It counts e to this power times as much as a late one."""
_LEAST_NEED = 0.2


def fit(
    options: ExtrapolateOptions,
    strengths: Sequence[Mapping[str, Any]],
    judge: Callable[[ExtrapolateOptions, Begin], float],
) -> list[dict[str, Any]]:
    """Where a line misses the model is measured. How much that matters is found by trying."""
    misses = _misses(options, judge)
    wanted = [replace(options, **each) for each in strengths]
    typical = min(wanted, key=lambda each: abs(each.keep - _TYPICAL_KEEP))

    def schedule(of: ExtrapolateOptions, decay: float | None) -> str:
        steps = len(misses)
        if decay is None:
            return usual_schedule(steps, of.count_of(steps))
        # Over a gap of n steps, a line's error adds up to about n cubed.
        needs = [(each * math.exp(-decay * n / steps)) ** (1 / 3) for n, each in enumerate(misses)]
        least = _LEAST_NEED * fmean(needs) or 1
        return spread_by([max(each, least) for each in needs], of.count_of(steps))

    @cache
    def quality(schedule: str, method: Method) -> float:
        return judge(replace(typical, schedule=schedule, method=method), History)

    decay = max((None, *_DECAYS), key=lambda each: quality(schedule(typical, each), options.method))
    method = max(get_args(Method), key=lambda each: quality(schedule(typical, decay), each))
    return [{"schedule": schedule(each, decay), "method": method} for each in wanted]


def _misses(
    options: ExtrapolateOptions, judge: Callable[[ExtrapolateOptions, Begin], float]
) -> list[float]:
    """For each step, how far a guess from the two before it would have moved the sample."""
    found: dict[int, list[float]] = defaultdict(list)

    class Survey(History):
        def __init__(self, noise: NoiseLevels, first: int, options: ExtrapolateOptions) -> None:
            super().__init__(noise, first, options)
            for position in range(len(noise.levels) - first):
                found.setdefault(position, [])

        def add(self, branch: Branch, call: Call, output: Any) -> Any:
            if branch.can_guess and branch.is_denoiser:
                levels, guess = [*self.noise.levels, 0], branch.guess(self.step, call)
                pairs = zip(tensors_in(guess), tensors_in(output), strict=True)
                miss = math.hypot(*(a.float().dist(b.float()).item() for a, b in pairs))
                length = abs(levels[self.step] - levels[self.step + 1])
                found[self.step - self.first].append(miss * length)
            return super().add(branch, call, output)

    judge(replace(options, keep=1, method="linear"), Survey)
    # A step with nothing before it to guess from is taken to be like the worst.
    means = [fmean(each) if each else None for each in found.values()]
    worst = max(filter(None, means), default=1)
    return [worst if each is None else each for each in means]
