"""What a reader can paste: the command that repeats a run, and the code that applies its winner."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

from ..core.config.settings import RunSettings
from ..core.config.sweeps import without
from ..core.contract.specs import BackendSpec, WorkloadSpec
from ..core.errors import BenchError
from ..core.planning.stacks import Stack
from ..core.registry import Registry
from ..core.results.model import Row, Run, TargetFigures, Verdict
from ..core.results.ranking import winner
from ..core.results.standing import Standing, compare_rows
from .content import printable

_FLAGS = {
    "run": ("workload", "device", "dtype", "samples", "repeats"),
    "workload": ("height", "width", "frames", "steps", "batch", "seed"),
}
_LONGEST_LINE = 80
_registry = cache(Registry)


def repeat_command(run: Run) -> str:
    """With only what differs from the defaults. Values of `env` come from the reader's shell."""
    settings = _changed(run.config.get("run", {}), asdict(RunSettings()))
    workload = run.config.get("workload", {})
    if name := settings.get("workload"):
        workload = _changed(workload, _defaults(_workload_spec(name)))
    sweep = run.config.get("sweep", {})
    swept = sweep | dict.fromkeys(("height", "width") if "resolution" in sweep else ())
    words = []
    for table, values in (("run", settings), ("workload", workload)):
        # A flag would override the sweep.
        for key, value in without(values, swept).items():
            if key in _FLAGS[table] and str(value).isprintable():
                words.append(f"--{key} {shlex.quote(str(value))}")
            elif key == "backends" and all(re.fullmatch(r"[\w:.+-]+", each) for each in value):
                words.append(f"--backends {shlex.quote(','.join(value))}")
            else:
                words.append(_assignment([table, key], value))
    words += [_assignment(["sweep", k], v) for k, v in sweep.items()]
    for name, variant in run.config.get("backends", {}).items():
        words += _variant_words(name, variant, settings.get("targets"))
    # The reader's own bench.toml must not mix in.
    return " \\\n  ".join(["bench-backends --config /dev/null", *words])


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
    options = _arguments(row.use, row.options)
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


def _arguments(use: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """All are shown for a plugin that is not installed here, whose defaults are unknown."""
    try:
        return Stack.named(use, _registry()).with_options(options, use).arguments
    except BenchError:
        return _changed(options, {})


def _variant_words(name: str, variant: Mapping[str, Any], shared_targets: Any) -> Iterator[str]:
    use, key = variant["use"], ["backends", name]
    options = _changed(_arguments(use, variant["options"]), {"targets": shared_targets})
    given = {"use": use != name and use, "options": options}
    given |= {field: variant.get(field) for field in ("python", "packages", "sweep", "repeats")}
    yield from (_assignment([*key, field], value) for field, value in given.items() if value)
    for variable in (each for each in variant["env"] if each.isidentifier()):
        start = shlex.quote(f"{_dotted([*key, 'env', variable])}=")
        yield f"--set {start}\"'${{{variable}?}}'\""  # an unset one stops the shell


def _assignment(key: Sequence[str], value: Any) -> str:
    return f"--set {shlex.quote(f'{_dotted(key)}={_toml(value)}')}"


def _dotted(key: Sequence[str]) -> str:
    return ".".join(
        name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _toml(name) for name in key
    )


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{_dotted([k])} = {_toml(v)}" for k, v in value.items() if v is not None)
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)


def _workload_spec(name: str) -> WorkloadSpec | None:
    try:
        return _registry().workload(name)
    except BenchError:
        return None


def _defaults(spec: BackendSpec | WorkloadSpec | None) -> dict[str, Any]:
    """None are known for a plugin that is not installed here, so all its options are shown."""
    try:
        return asdict(spec.options(**{**spec.defaults, **spec.fixed})) if spec else {}
    except (TypeError, ValueError):
        return {}


def _changed(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in values.items() if v is not None and v != defaults.get(k)}
