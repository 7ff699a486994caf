"""The lines of code that apply a run's winner to the reader's own pipeline."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import Row, Run, Verdict
from ..toolkit.results import RECIPE_FILE, Comparison, compare_rows, optimize_options, winner
from .content import printable

_LONGEST_LINE = 80
_IMPORT = "import bench_backends as bb"


def deploy_line(run: Run) -> str:
    """For the best row alone, with any comment that it cannot do without."""
    rows = _recommended(run, run.verdict, run.results) if run.verdict else []
    if not rows:
        return ""
    first, *_ = rows
    lines = [*_preconditions(first), *_limit(first, run.results)]
    if first.lossy:
        lines.append(f"# Lossy, with {_loss(first)}.")
    call = f"bb.optimize({', '.join(_arguments(run, first))})"
    return "\n".join(map(printable, [*lines, f"{_IMPORT}; {call}"]))


def deploy_lines(run: Run, verdict: Verdict, rows: Sequence[Row]) -> str:
    """Empty unless a backend clearly beats eager. A lossy one comes second, commented out."""
    if not (recommended := _recommended(run, verdict, rows)):
        return ""
    first, *others = recommended
    lines = [_IMPORT, *_preconditions(first)]
    if first.lossy:
        lines.append(f"# Lossy, with {_loss(first)}.")
    lines += [*_limit(first, rows), *_call(run, first)]
    for lossy in others:
        lines.append(f"# Or faster and lossy, with {_loss(lossy)}:")
        lines += [*_limit(lossy, rows), *(f"# {line}" for line in _call(run, lossy))]
    return "\n".join(map(printable, lines))


def _recommended(run: Run, verdict: Verdict, rows: Sequence[Row]) -> list[Row]:
    if run.tuning:
        return [run.winner] if run.winner and not run.winner.is_baseline else []
    lossless, lossy = (winner(ranking, rows) for ranking in (verdict.lossless, verdict.lossy))
    if lossless and lossy and compare_rows(lossy, lossless) is not Comparison.FASTER:
        lossy = None
    return [row for row in (lossless, lossy) if row]


def _loss(row: Row) -> str:
    scores = row.quality.scores if row.quality else {}
    names = [name for name in ("psnr", "snr") if name in scores]
    losses = [f"a worst {name.upper()} of {scores[name].worst:.1f} dB" for name in names]
    if not losses and row.psnr_db is not None:
        losses.append(f"a PSNR of {row.psnr_db:.1f} dB")
    if losses and row.model.get("random_weights"):
        losses[-1] += " on random weights"
    if row.skipped_share is None:  # a cache's error is that of a step that skips nothing
        losses.append(f"error {row.error or 0:.2g}")
    return " and ".join(losses) or f"{row.skipped_share:.0%} of the work skipped"


def _preconditions(row: Row) -> Iterator[str]:
    if "interpreter" in row.environment:
        yield f"# Needs its own environment, with torch {row.environment.get('torch')}."
    if variables := row.environment.get("variables"):
        yield f"# Measured with these variables set: {', '.join(variables)}"
    if offload := row.params.get("offload"):
        yield f"# Measured with diffusers' {offload} offloading, enabled before optimize."
    if (precision := row.params.get("matmul_precision", "highest")) != "highest":
        yield from ("import torch", f"torch.set_float32_matmul_precision({precision!r})")


def _limit(row: Row, rows: Sequence[Row]) -> Iterator[str]:
    if not row.takes_any_length:
        times = {
            other.label: other.pipeline.median_ms
            for other in rows
            if other.pipeline and other.status == "ok" and other.lossy <= row.lossy
            if other.takes_any_length
        }
        instead = f"; for any length, use {min(times, key=times.__getitem__)}" if times else ""
        yield f"# Only for prompts of as many tokens as the example's{instead}."


def _call(run: Run, row: Row) -> list[str]:
    arguments = _arguments(run, row)
    if len(line := f"bb.optimize({', '.join(arguments)})") <= _LONGEST_LINE:
        return [line]
    return ["bb.optimize(", *(f"    {argument}," for argument in arguments), ")"]


def _arguments(run: Run, row: Row) -> list[str]:
    options = dict(optimize_options(row))
    if any(target.left_eager for target in row.targets.values()):
        options["targets"] = row.applied_to
    subject, example = "pipe", "call_arguments"
    if not row.pipeline:  # the module that was compiled, which may lie within the model
        subject, example = re.sub(r"\W", "_", [*row.applied_to, "model"][0]), "inputs"
        options.pop("targets", None)
    arguments = [repr(row.use)] + [
        f"{name}={value!r}" if name.isidentifier() else f"**{ {name: value}!r}"
        for name, value in options.items()
    ]
    if run.tuning and row.pipeline:  # a recipe's targets are those of a whole pipeline
        arguments = [f"recipe={str((run.folder or Path()) / RECIPE_FILE)!r}"]
    if isinstance(call := row.model.get("call"), dict):
        example = repr({name: value for name, value in call.items() if value is not None})
    if row.needs_example is not False:
        arguments.append(f"example={example}")
    return [subject, *arguments]
