"""The lines of code that apply a run's winner to the reader's own pipeline."""

import re
from collections.abc import Iterator, Sequence

from .. import Row, TargetFigures, Verdict
from ..toolkit.results import Standing, compare_rows, optimize_options, winner
from .content import printable

_LONGEST_LINE = 80


def deploy_lines(verdict: Verdict, rows: Sequence[Row]) -> str:
    """Empty unless a backend clearly beats eager. A lossy one comes second, commented out."""
    lossless, lossy = (winner(ranking, rows) for ranking in (verdict.lossless, verdict.lossy))
    if lossless and lossy and compare_rows(lossy, lossless) is not Standing.FASTER:
        lossy = None
    if not (first := lossless or lossy):
        return ""
    lines = ["import bench_backends as bb", *_preconditions(first)]
    lines += [f"# Lossy, with error {first.error or 0:.2g}."] * first.lossy
    lines += [*_limit(first, rows), *_call(first)]
    if lossless and lossy:
        lines.append(f"# Or faster and lossy, with error {lossy.error or 0:.2g}:")
        lines += [*_limit(lossy, rows), *(f"# {line}" for line in _call(lossy))]
    return "\n".join(map(printable, lines))


def _preconditions(row: Row) -> Iterator[str]:
    if "interpreter" in row.environment:
        yield f"# Needs its own environment, with torch {row.environment.get('torch')}."
    if variables := row.environment.get("variables"):
        yield f"# Measured with these variables set: {', '.join(variables)}"
    if (precision := row.params.get("matmul_precision", "highest")) != "highest":
        yield from ("import torch", f"torch.set_float32_matmul_precision({precision!r})")


def _limit(row: Row, rows: Sequence[Row]) -> Iterator[str]:
    if not _takes_any_prompt(row):
        times = {
            other.label: other.pipeline.median_ms
            for other in rows
            if other.pipeline and other.status == "ok" and other.lossy <= row.lossy
            if _takes_any_prompt(other)
        }
        instead = f"; for any length, use {min(times, key=times.__getitem__)}" if times else ""
        yield f"# Only for prompts of as many tokens as the example's{instead}."


def _takes_any_prompt(row: Row) -> bool:
    return row.other_prompt_length is None or row.other_prompt_length.status == "ok"


def _call(row: Row) -> list[str]:
    options = dict(optimize_options(row))
    if any(target.left_eager for target in row.targets.values()):
        options["targets"] = [name for name, target in row.targets.items() if _was_applied(target)]
    subject, example = "pipe", "call_arguments"
    if not row.pipeline:  # the module that was compiled, which may lie within the model
        subject = next((name for name, t in row.targets.items() if _was_applied(t)), "model")
        subject, example = re.sub(r"\W", "_", subject), "inputs"
        options.pop("targets", None)
    arguments = [
        f"{name}={value!r}" if name.isidentifier() else f"**{ {name: value}!r}"
        for name, value in options.items()
    ]
    if isinstance(call := row.model.get("call"), dict):
        example = repr({name: value for name, value in call.items() if value is not None})
    arguments = [subject, repr(row.use), *arguments]
    if row.needs_example is not False:
        arguments.append(f"example={example}")
    if len(line := f"bb.optimize({', '.join(arguments)})") <= _LONGEST_LINE:
        return [line]
    return ["bb.optimize(", *(f"    {argument}," for argument in arguments), ")"]


def _was_applied(target: TargetFigures) -> bool:
    return target.compiled or target.compile_s is not None  # a stack may have no compiler
