"""A given number of samples from Triton's `do_bench`, whose own arguments are milliseconds."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

UNTIMED_CALLS = 7


@functools.cache
def load_do_bench() -> Callable[..., Any]:
    """Its first use builds Triton's driver: a pause in which a warmed-up GPU would cool."""
    do_bench: Callable[..., Any] = import_module("triton.testing").do_bench
    do_bench(lambda: None, warmup=0, rep=0)
    return do_bench


def returns_all_samples() -> bool:
    major, minor = import_module("triton").__version__.split(".")[:2]
    return (int(major), int(minor)) >= (3, 2)


class DoBench:
    def __init__(
        self, work: Callable[[], object], per_call_s: float, prepare: Callable[[int], None]
    ) -> None:
        self._work, self._prepare = work, prepare
        self._ms_per_sample = per_call_s * 1000

    def __call__(self, count: int) -> list[float]:
        samples: list[float] = []
        while (missing := count - len(samples)) > 0:
            # Ask for a little more than is missing: another round costs its untimed calls again.
            budget_ms = (missing * 1.05 + 1) * self._ms_per_sample
            self._prepare(2 * missing + UNTIMED_CALLS)
            taken, drawn = self._round(budget_ms, missing)
            if taken < missing:  # its own estimate includes the cache flush
                self._ms_per_sample = budget_ms / taken
            samples += drawn
        return samples[:count]

    def _round(self, budget_ms: float, wanted: int) -> tuple[int, list[float]]:
        """How many calls were timed, and the samples that they give."""
        if returns_all_samples():
            drawn = load_do_bench()(self._work, warmup=0, rep=budget_ms, return_mode="all")
            return len(drawn), drawn
        calls = 0

        def counted() -> None:
            nonlocal calls
            calls += 1
            self._work()

        # Older releases give only quantiles, which stand for samples if there were as many calls.
        ranks = [rank / (wanted - 1) for rank in range(wanted)] if wanted > 1 else [0.5, 0.5]
        drawn = load_do_bench()(counted, warmup=0, rep=budget_ms, quantiles=ranks)
        taken = calls - UNTIMED_CALLS
        return taken, drawn if taken >= wanted else []
