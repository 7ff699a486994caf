"""A row's figures and remarks in words, the same in every format."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from .. import Row, Run, Timing
from ..toolkit.results import (
    Comparison,
    Estimate,
    generation_vs_eager,
    labelled,
    pipeline_speedup,
    step_speedup,
    step_vs_eager,
    targets_vs_eager,
)

NOT_MEASURED = "-"
_MOST_NAMED = 8
_VISIBLE_DRIFT = 0.02
_LOPSIDED = 0.1
_FARTHEST = 1000  # two samples can give an interval of any width
_PACKAGES = ("torch", "diffusers", "transformers")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Column:
    title: str
    cell: Callable[[Row], str | None]
    is_numeric: bool = True


def printable(text: str) -> str:
    """One line that cannot steer a terminal."""
    return _CONTROL.sub(lambda found: " " if found[0].isspace() else ascii(found[0])[1:-1], text)


def heading(rows: Sequence[Row], is_brief: bool = False) -> str:
    """What the rows of one case ran, and where."""
    row = next((row for row in rows if row.model or row.environment), rows[0])
    params, environment = row.params, row.environment
    facts = [
        f"{params['width']}x{params['height']}"
        if params.get("width") and params.get("height")
        else "",
        counted(params["frames"], "frame") if params.get("frames") else "",
        counted(params["steps"], "step") if params.get("steps") else "",
        f"batch {params['batch']}" if params.get("batch") else "",
        params.get("dtype"),
        row.model.get("summary"),
        f"{_si(row.pipeline_flops)}FLOP a generation"
        if row.pipeline_flops and not is_brief
        else "",
        f"{_si(row.flops)}FLOP a step" if row.flops and not is_brief else "",
    ]
    software = "" if _differs(rows, "torch") else f", torch {environment.get('torch')}"
    place = f" {environment.get('device')}{software}." if environment else ""
    if is_brief:  # its table has no room for them
        place += "".join(_other_versions(rows))
    return printable(f"{row.case_label}: {', '.join(str(fact) for fact in facts if fact)}.{place}")


def _other_versions(rows: Sequence[Row]) -> Iterator[str]:
    packages = [package for package in _PACKAGES if _differs(rows, package)]
    sharing: dict[str, list[str]] = {}
    for row in (row for row in rows if row.environment and packages):
        versions = ", ".join(f"{name} {row.environment.get(name)}" for name in packages)
        sharing.setdefault(versions, []).append(row.label)
    return (f" {listed(labels)}: {versions}." for versions, labels in sharing.items())


def speedup_note(rows: Sequence[Row]) -> str:
    """Without this, a row's speed-up would not follow from the times in its table."""
    if any(row.new_length for row in rows):
        return (
            "A prompt's length changes this model's shapes, so the speed-up and the ranking are "
            "by generations whose prompts each have a new length."
        )
    # In schema 1, each row has a baseline of its own.
    if not (shown := next((row.overall_time for row in rows if row.is_baseline), None)):
        return ""
    sharing: dict[str, list[str]] = {}
    for row in rows:
        own = row.baseline.overall_time if row.baseline and row.step else None
        if own and abs(own.median_ms / shown.median_ms - 1) > _VISIBLE_DRIFT:
            time = f"{_median(own, 1000)} s" if row.pipeline else f"{_median(own, 1)} ms"
            sharing.setdefault(time, []).append(row.label)
    times = "; ".join(f"{time} for {listed(labels)}" for time, labels in sharing.items())
    return printable(f"A speed-up is over eager as it ran beside that row: {times}.") * bool(times)


def identity_columns(rows: Sequence[Row]) -> list[Column]:
    """The backend, and the versions and repeats that are not the same in every row."""

    def version_of(package: str) -> Column:
        return Column(package, lambda row: row.environment.get(package), is_numeric=False)

    columns = [BACKEND, *(version_of(package) for package in _PACKAGES if _differs(rows, package))]
    if len({row.repeats for row in rows if row.status == "ok"}) > 1:
        columns.append(Column("repeats", lambda row: str(row.repeats)))
    return columns


def figure_columns(rows: Sequence[Row]) -> list[Column]:
    """With one for each metric that was measured."""

    def of_metric(name: str) -> Column:
        def cell(row: Row) -> str | None:
            score = row.quality and row.quality.scores.get(name)
            return f"{figure(score.worst, 4)} ({figure(score.mean, 4)})" if score else None

        return Column(f"worst (mean) {printable(name)}", cell)

    names = dict.fromkeys(name for row in rows if row.quality for name in row.quality.scores)
    return [*identity_columns(rows), *SPEED, *COST, *map(of_metric, names)]


def summary_columns(rows: Sequence[Row]) -> list[Column]:
    """Those that answer the question, within 80 characters."""
    is_pipeline = any(row.pipeline for row in rows)
    has_lengths = any(_new_length(row, _median) for row in rows)
    return [
        Column("backend", lambda row: row.label, is_numeric=False),
        Column("generation s", lambda row: _median(row.pipeline, 1000)),
        Column("new length s", lambda row: _new_length(row, _median)),
        Column("speed-up", lambda row: _brief_speedup(row, is_pipeline)),
        Column("step ms", lambda row: None if has_lengths else _median(row.step, 1)),
        COMPILE,
        Column("memory GiB", _gib),
        Column("accuracy", _accuracy, is_numeric=False),
    ]


def remarks(run: Run) -> Iterator[tuple[str, Row | None]]:
    """Why rows are not ok, each with a row that it is true of, then the warnings."""
    faults: dict[tuple[str, str, str | None], list[Row]] = {}
    warned: dict[str, list[Row]] = {}
    for row in run.results:
        if row.reason:
            faults.setdefault((row.status, row.reason, row.log), []).append(row)
        for warning in row.warnings:
            warned.setdefault(warning, []).append(row)
    for (status, reason, _), rows in faults.items():
        yield printable(f"{_names(rows)} ({status}): {reason}"), rows[0]
    for warning in run.warnings:
        yield printable(f"Warning: {warning}"), None
    # The terminal shows only the first few, and no column says that a part was left eager.
    causes = [t.left_eager for row in run.results for t in row.targets.values() if t.left_eager]
    for warning in sorted(warned, key=lambda text: not any(cause in text for cause in causes)):
        yield printable(f"Warning ({_names(warned[warning])}): {warning}"), None


def counted(number: int, thing: str) -> str:
    return f"{number} {thing}{'' if number == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def _names(rows: Sequence[Row]) -> str:
    return listed([labelled(row.backend, row.swept | row.case) for row in rows])


def _differs(rows: Sequence[Row], package: str) -> bool:
    return len({row.environment.get(package) for row in rows if row.environment}) > 1


def _si(value: float) -> str:
    for power, prefix in ((15, "P"), (12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if value >= 10**power:
            return f"{value / 10**power:.3g} {prefix}"
    return f"{value:g} "


def figure(value: float | None, digits: int = 3) -> str | None:
    """At least `digits` significant digits, and never an exponent for a large number."""
    if value is None:
        return None
    return f"{value:.0f}" if value >= 10 ** (digits - 1) or not value else f"{value:#.{digits}g}"


def time_text(timing: Timing | None, unit_ms: float = 1, unit: str = "") -> str | None:
    if timing is None:
        return None
    time = Estimate(*(each / unit_ms for each in timing.estimate))
    width = time.relative_half_width
    spread = f"±{max(width, 0.001):.1%}" if width < 0.1 else f"±{width:.0%}"
    return f"{figure(time.value, 4)}{unit} {_range(time) if is_lopsided(time) else spread}"


def speedup_text(speedup: float | None, interval: tuple[float, float] | None) -> str | None:
    if speedup is None or interval is None:
        return None
    estimate = Estimate(speedup, *interval)
    value = f"{speedup:.2f}x" if speedup >= 0.1 else f"{figure(speedup, 2)}x"
    if is_lopsided(estimate):
        return f"{value} {_range(estimate)}"
    width = (estimate.high - estimate.low) / 2
    decimals = 2 if speedup >= 0.1 else 1 - math.floor(math.log10(speedup))
    return f"{value} ±{max(width, 10**-decimals):.{decimals}f}"


def is_lopsided(estimate: Estimate) -> bool:
    """Whether half the interval's width would misplace its ends."""
    return abs(estimate.high + estimate.low - 2 * estimate.value) > _LOPSIDED * estimate.value


def _range(estimate: Estimate) -> str:
    low = "0" if estimate.low < estimate.value / _FARTHEST else figure(estimate.low)
    high = "∞" if estimate.high > estimate.value * _FARTHEST else figure(estimate.high)
    return f"({low} to {high})"


def _generation_speedup(row: Row) -> str | None:
    return _speedup(row, pipeline_speedup(row), generation_vs_eager)


def _step_speedup(row: Row) -> str | None:
    return _speedup(row, step_speedup(row), step_vs_eager)


def _speedup(row: Row, gain: Estimate | None, judge: Callable[[Row], Comparison]) -> str | None:
    if gain is None:
        return None
    if row.is_baseline:
        return "1.00x"
    text, comparison = speedup_text(gain.value, gain.interval), judge(row)
    if comparison in (Comparison.TIED, Comparison.TOO_NOISY):
        return f"{text} {'tie' if comparison is Comparison.TIED else 'too noisy'}"
    # Where only the samples show it, the interval alone would read as noise.
    return f"{text} {comparison.name.lower()}" if gain.low <= 1 <= gain.high else text


def _brief_speedup(row: Row, is_pipeline: bool) -> str | None:
    if not (gain := pipeline_speedup(row) if is_pipeline else step_speedup(row)):
        return None
    text = f"{gain.value:.2f}x" if gain.value >= 0.1 else f"{figure(gain.value, 1)}x"
    doubts = {Comparison.TIED: " tie", Comparison.TOO_NOISY: " noisy"}
    return text + ("" if row.is_baseline else doubts.get(generation_vs_eager(row), ""))


def _median(timing: Timing | None, unit_ms: float) -> str | None:
    return figure(timing.median_ms / unit_ms) if timing else None


def _new_length(row: Row, shown: Callable[[Timing | None, float], str | None]) -> str | None:
    if row.other_prompt_length and not row.takes_any_length:
        return row.other_prompt_length.status
    return shown(row.new_length, 1000)


def _accuracy(row: Row) -> str:
    scores = row.quality.scores if row.quality else {}
    in_db = [scores[name] for name in ("psnr", "snr") if name in scores]
    for score in in_db:
        if score.worst < (score.limit or 0):
            return f"fails {score.worst:.1f} dB"
    if row.status != "ok" or not row.lossy:
        return row.status
    if in_db:
        return f"lossy {min(score.worst for score in in_db):.1f} dB"
    return "lossy" if row.skipped_share is not None else f"lossy {row.error or 0:.2g}"


def _break_even(row: Row) -> str | None:
    if row.is_baseline or row.status != "ok":
        return None
    if row.break_even_generations:
        return str(row.break_even_generations)
    generation, targets = generation_vs_eager(row), targets_vs_eager(row)
    is_tied = generation is targets is Comparison.TIED
    is_slower = generation is not Comparison.FASTER and Comparison.SLOWER in (generation, targets)
    return "never" if is_tied or is_slower else "unclear"


def error_text(error: float | None) -> str | None:
    if error is None:
        return None
    return f"{error:.4f}" if error >= 0.001 else f"{error:.1e}" if error else "0"


def _tflops(row: Row) -> str | None:
    # The peak is the 16-bit one, and a lossy backend may compute in 8 bits at twice that.
    share = f" ({row.peak_share:.0%})" if row.peak_share and not row.lossy else ""
    return f"{figure(row.tflops)}{share}" if row.tflops else None


def _gib(row: Row) -> str | None:
    return figure(row.peak_memory_bytes and row.peak_memory_bytes / 2**30)


BACKEND = Column(
    "backend", lambda row: row.label + (" (lossy)" if row.lossy else ""), is_numeric=False
)
COMPILE = Column("compile s", lambda row: None if row.is_baseline else figure(row.compile_s))
SPEEDUP = Column("speed-up", _generation_speedup)
STEP_SPEEDUP = Column("step speed-up", _step_speedup)
PSNR = Column("PSNR dB", lambda row: "same" if row.image_identical else figure(row.psnr_db))
SPEED = (
    Column("status", lambda row: row.status, is_numeric=False),
    Column("generation s", lambda row: time_text(row.pipeline, unit_ms=1000)),
    Column("new length s", lambda row: _new_length(row, time_text)),
    SPEEDUP,
    Column("step ms", lambda row: time_text(row.step)),
    STEP_SPEEDUP,
    Column(
        "skipped", lambda row: None if row.skipped_share is None else f"{row.skipped_share:.0%}"
    ),
    Column("TFLOP/s", _tflops),
    Column(
        "drift", lambda row: None if row.is_baseline or not row.drift else f"{row.drift - 1:+.1%}"
    ),
)
COST = (
    COMPILE,
    Column("warm start s", lambda row: figure(row.warm_start_s)),
    Column("pays off after", _break_even),
    Column("peak GiB", _gib),
    Column("J a step", lambda row: figure(row.energy_j)),
    Column("error", lambda row: error_text(row.error)),
    PSNR,
)
