"""Merge the figures of a backend's repeated workers into one set."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import TypeVar

from .figures import Figures, TargetFigures, Timer, Timing
from .stats import Estimate, across_processes, median_estimate

N = TypeVar("N", int, float)

_FALLBACKS_FIRST: tuple[Timer, ...] = ("generation", "wall", "do_bench")


def combine_figures(repeats: Sequence[Figures]) -> Figures:
    """Times and power take the median; errors and memory take the worst."""
    return Figures(
        step=_combine_timings([f.step for f in repeats]),
        pipeline=_combine_timings([f.pipeline for f in repeats]),
        new_length=_combine_timings([f.new_length for f in repeats]),
        outside_targets_ms=over(median, (f.outside_targets_ms for f in repeats)),
        surroundings_ms={
            name: median(f.surroundings_ms[name] for f in repeats if name in f.surroundings_ms)
            for name in repeats[0].surroundings_ms
        },
        targets={
            name: _combine_targets([f.targets[name] for f in repeats if name in f.targets])
            for name in repeats[0].targets
        },
        error=over(max, (f.error for f in repeats)),
        peak_memory_bytes=over(max, (f.peak_memory_bytes for f in repeats)),
        device_memory_bytes=over(max, (f.device_memory_bytes for f in repeats)),
        clock_mhz=over(median, (f.clock_mhz for f in repeats)),
        power_w=over(median, (f.power_w for f in repeats)),
        energy_j=over(median, (f.energy_j for f in repeats)),
    )


def total_time(parts: Sequence[Timing]) -> Timing:
    """Of parts that were timed in the same generations, whose samples thus belong together."""
    if len(parts) == 1:
        return parts[0]
    samples_ms = [sum(each) for each in zip(*(p.samples_ms for p in parts), strict=False)]
    medians_ms = [sum(each) for each in zip(*(p.repeat_medians_ms for p in parts), strict=False)]
    are_paired = all(len(part.samples_ms) == len(samples_ms) > 1 for part in parts)
    if len(medians_ms) > 1 or not are_paired or min(samples_ms) <= 0:
        # Only the parts' own intervals hold what their repeats showed.
        estimate = Estimate(*map(sum, zip(*(part.estimate for part in parts), strict=True)))
    else:
        estimate = median_estimate(samples_ms)
    return Timing(
        median_ms=estimate.value,
        ci95_ms=estimate.interval,
        samples_ms=samples_ms,
        timer="generation",
        repeat_medians_ms=medians_ms,
    )


def over(reduce: Callable[[list[N]], N], values: Iterable[N | None]) -> N | None:
    """Reduce the values, or give None if any of them was not measured."""
    everything = list(values)
    measured = [value for value in everything if value is not None]
    return reduce(measured) if measured and len(measured) == len(everything) else None


def _combine_targets(repeats: Sequence[TargetFigures]) -> TargetFigures:
    in_generation = [target.in_generation for target in repeats]
    return replace(
        repeats[0],
        time=_combine_timings([target.time for target in repeats]),
        in_generation=_combine_timings(in_generation) if all(in_generation) else None,
        compiled=all(target.compiled for target in repeats),
        left_eager=next((target.left_eager for target in repeats if target.left_eager), None),
        compile_s=over(median, (target.compile_s for target in repeats)),
        first_call_s=over(median, (target.first_call_s for target in repeats)),
        error=over(max, (target.error for target in repeats)),
    )


def _combine_timings(repeats: Sequence[Timing | None]) -> Timing | None:
    if not (timings := [timing for timing in repeats if timing]):
        return None
    estimate = across_processes([timing.estimate for timing in timings])
    samples_ms = [sample for timing in timings for sample in timing.samples_ms]
    timers = {timing.timer for timing in timings}
    return Timing(
        median_ms=estimate.value,
        ci95_ms=estimate.interval,
        samples_ms=samples_ms,
        mean_ms=fmean(samples_ms),
        timer=next(timer for timer in _FALLBACKS_FIRST if timer in timers),
        wall_ms=over(median, (timing.wall_ms for timing in timings)),
        repeat_medians_ms=[timing.median_ms for timing in timings],
    )
