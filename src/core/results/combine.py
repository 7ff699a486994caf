"""Merge the figures of a backend's repeated workers into one set."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import TypeVar

from .model import Figures, TargetFigures, Timing
from .stats import across_processes

N = TypeVar("N", int, float)


def combine_figures(repeats: Sequence[Figures]) -> Figures:
    """Times and power take the median; errors and memory take the worst."""
    return Figures(
        step=_combine_timings([f.step for f in repeats]),
        pipeline=_combine_timings([f.pipeline for f in repeats]),
        targets={
            name: _combine_targets([f.targets[name] for f in repeats])
            for name in repeats[0].targets
        },
        error=over(max, (f.error for f in repeats)),
        peak_memory_bytes=over(max, (f.peak_memory_bytes for f in repeats)),
        device_memory_bytes=over(max, (f.device_memory_bytes for f in repeats)),
        clock_mhz=over(median, (f.clock_mhz for f in repeats)),
        power_w=over(median, (f.power_w for f in repeats)),
        energy_j=over(median, (f.energy_j for f in repeats)),
    )


def over(reduce: Callable[[list[N]], N], values: Iterable[N | None]) -> N | None:
    """Reduce the values, or give None if any of them was not measured."""
    everything = list(values)
    measured = [value for value in everything if value is not None]
    return reduce(measured) if measured and len(measured) == len(everything) else None


def _combine_targets(repeats: Sequence[TargetFigures]) -> TargetFigures:
    return replace(
        repeats[0],
        time=_combine_timings([target.time for target in repeats]),
        compile_s=over(median, (target.compile_s for target in repeats)),
        first_call_s=over(median, (target.first_call_s for target in repeats)),
        error=over(max, (target.error for target in repeats)),
    )


def _combine_timings(repeats: Sequence[Timing | None]) -> Timing | None:
    timings = [timing for timing in repeats if timing]
    if not timings:
        return None
    estimate = across_processes([timing.estimate for timing in timings])
    samples_ms = [sample for timing in timings for sample in timing.samples_ms]
    return Timing(
        median_ms=estimate.value,
        ci95_ms=estimate.interval,
        samples_ms=samples_ms,
        mean_ms=fmean(samples_ms),
        timer="do_bench" if all(timing.timer == "do_bench" for timing in timings) else "wall",
        wall_ms=over(median, (timing.wall_ms for timing in timings)),
        repeat_medians_ms=[timing.median_ms for timing in timings],
    )
