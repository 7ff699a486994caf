"""Conformance checks, for a plugin's author to call from pytest."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from .. import Row, compare
from ..core.contract.hooks import PROJECT
from ..core.registry import Registry

_IMPORTS_TORCH = (
    "import sys, importlib; importlib.import_module(sys.argv[1]); print('torch' in sys.modules)"
)
_FATAL_WARNINGS = ("was not compiled", "overwrites its output", "on a second set of inputs")


def check_plugin(distribution: str) -> None:
    """Assert that an installed plugin loads cleanly, and without importing torch."""
    __tracebackhide__ = True
    name = canonicalize_name(distribution)
    points = [
        point
        for point in entry_points(group=PROJECT)
        if point.dist and canonicalize_name(point.dist.name) == name
    ]
    problems = [p for p in Registry().problems if canonicalize_name(p.split(":")[0]) == name]
    if not points:
        problems.append(f"no installed distribution of this name has a [{PROJECT}] entry point")
    for point in points:
        command = [sys.executable, "-c", _IMPORTS_TORCH, point.module]
        if subprocess.run(command, capture_output=True, text=True).stdout.endswith("True\n"):
            problems.append(f"importing {point.module} imports torch; leave that to the factory")
    _assert_none(distribution, problems)


def check_backend(
    name: str, workload: str, *, options: Mapping[str, Any] | None = None, **settings: Any
) -> Row:
    """Assert that, in a real worker, the backend compiles `workload` and its outputs are right.

    `settings` are passed to `compare`. Returns the backend's row, for assertions of your own.
    """
    __tracebackhide__ = True
    return _checked_row(name, workload, {"backends": {name: {"options": options or {}}}}, settings)


def check_workload(name: str, **settings: Any) -> Row:
    """Assert that the workload runs, and that a backend's accuracy can be judged on it."""
    __tracebackhide__ = True
    baseline = Registry().baseline().name
    return _checked_row(baseline, name, {}, settings)


def check_changes(
    name: str | None = None,
    model: Any = None,
    inputs: dict[str, Any] | None = None,
    *,
    device: str = "cpu",
    **options: Any,
) -> Mapping[str, str]:
    """Assert that each kind of change to a model after `optimize` takes effect, or is refused.

    `model` is a module that the backend takes, and `inputs` the keyword arguments of a call; by
    default, a small one on `device`. `options` go to `optimize`. Returns what each change met.
    Under a cache, `model` is a denoiser that takes a `timestep`, and runs in a small pipeline.
    """
    __tracebackhide__ = True
    from .changes import try_changes
    from .subject import Subject

    subject = Subject(name, model, inputs, device, options)
    results = try_changes(
        subject.model, subject.inputs, subject.optimize, subject.call, subject.tolerance
    )
    ignored = [f"it ignores {change}" for change, result in results.items() if result == "ignored"]
    _assert_none(subject.name, ignored)
    return results


def check_restore(
    name: str | None = None,
    model: Any = None,
    inputs: dict[str, Any] | None = None,
    *,
    device: str = "cpu",
    **options: Any,
) -> str:
    """Assert that `restore` gives eager's output back to the bit, or refuses and changes nothing.

    A second `optimize` must then give the first one's output, on a GPU to within rounding.
    It takes the arguments of `check_changes`, and returns "restored" or "refused".
    """
    __tracebackhide__ = True
    from .serving import try_restore
    from .subject import Subject

    subject = Subject(name, model, inputs, device, options)
    result, problems = try_restore(subject)
    _assert_none(subject.name, problems)
    return result


def check_threads(
    name: str | None = None,
    model: Any = None,
    inputs: dict[str, Any] | None = None,
    *,
    device: str = "cpu",
    **options: Any,
) -> None:
    """Assert that four threads, on two streams if on a GPU, each get what they would get alone.

    It takes the arguments of `check_changes`.
    """
    __tracebackhide__ = True
    from .serving import thread_problems
    from .subject import Subject

    subject = Subject(name, model, inputs, device, options)
    _assert_none(subject.name, list(thread_problems(subject)))


def _checked_row(
    backend: str, workload: str, config: Mapping[str, Any], settings: Mapping[str, Any]
) -> Row:
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory() as folder:
        quick: dict[str, Any] = {"samples": 3, "out": folder}
        run = compare([backend], workload, config=config, **{**quick, **settings})
        row = run[backend]
        assert run.folder
        _assert_none(f"{backend} on {workload}", list(_problems(row, run.folder)))
    return row


def _problems(row: Row, folder: Path) -> Iterator[str]:
    if row.status != "ok":
        log = (folder / row.log).read_text(errors="replace")[-3000:] if row.log else ""
        yield f"{row.status}: {row.reason}\n{log}"
    yield from (w for w in row.warnings if any(phrase in w for phrase in _FATAL_WARNINGS))


def _assert_none(subject: str, problems: list[str]) -> None:
    __tracebackhide__ = True
    if problems:
        raise AssertionError(f"{subject} does not conform:\n- " + "\n- ".join(problems))
