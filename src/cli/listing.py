"""`bench-backends list`: a line for each entry, with what it needs in numbered notes."""

from collections import defaultdict
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..core.contract.specs import BackendSpec, StackSpec
from ..core.planning.availability import why_unavailable
from ..core.registry import DISTRIBUTION, Registry
from ..reports.content import printable

_HINTS = """\
dynamo:NAME is any backend that is registered with Dynamo.
attention:NAME is any attention backend of diffusers.
A compiler and stages of different kinds stack: int8-linear+inductor-regional.
A -tiny workload is its model in miniature, for CPUs and tests.
A Hub name, a model's folder and file.py:function are workloads too."""


def show_listing() -> None:
    registry, console = Registry(), Console(highlight=False)
    marks: dict[str, str] = defaultdict(lambda: f"[{len(marks) + 1}]")
    for heading, specs in _sections(registry).items():
        table = Table.grid(
            Column(width=3), Column(no_wrap=True), Column(overflow="fold"), padding=(0, 1)
        )
        notes = {spec.name: _note(spec, registry) for spec in specs}
        miniatures = {name: _miniature_of(name, notes) for name in notes}
        for spec in specs:
            if spec.name in miniatures.values():
                continue
            note, names = notes[spec.name], filter(None, (spec.name, miniatures[spec.name]))
            cells = (marks[note] if note else "", ", ".join(names), spec.description)
            table.add_row(*(Text(printable(cell)) for cell in cells))
        console.print(Text(printable(heading), "bold"), table, "", sep="\n")
    for note, mark in marks.items():
        console.print(Text(printable(f"{mark} {note}")), soft_wrap=True)
    console.print(f"\n{_HINTS}" if marks else _HINTS)
    for problem in registry.problems:
        console.print(Text(printable(f"Broken plugin {problem}"), "red"), soft_wrap=True)


def _sections(registry: Registry) -> dict[str, list[Any]]:
    sections = defaultdict(list)
    for catalogue in (registry.backends, registry.workloads):
        for name, spec in catalogue.items():
            origin = catalogue.origins[name]
            heading = _heading(spec) + ("" if origin == DISTRIBUTION else f", from {origin}")
            sections[heading].append(spec)
    return sections


def _heading(spec: Any) -> str:
    if not isinstance(spec, BackendSpec):
        return "Workloads"
    if isinstance(spec, StackSpec):
        return "Stacks"
    return "Compilers" if spec.kind == "compiler" else f"Stages of the kind {spec.kind}"


def _note(spec: Any, registry: Registry) -> str | None:
    stages = [registry.backend(each) or spec for each in getattr(spec, "stages", ())] or [spec]
    if reason := next(filter(None, map(why_unavailable, stages)), None):
        return f"unavailable: {reason}"
    environment = getattr(spec, "environment", None)
    if environment is None:
        return None
    size = f" ({environment.size_gb:g} GB)" if environment.size_gb else ""
    return f"runs in an environment of its own{size}"


def _miniature_of(name: str, notes: dict[str, str | None]) -> str | None:
    """The `-tiny` that shares the most of this name, if it can run wherever the model can."""
    if name.endswith("-tiny"):
        return None
    words = name.split("-")
    candidates = ("-".join([*words[:kept], "tiny"]) for kept in range(len(words), 0, -1))
    found = next((each for each in candidates if each in notes), None)
    return found if found and notes[found] == notes[name] else None
