"""`bench-backends list`."""

from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..core.planning.availability import why_unavailable
from ..core.registry import Catalogue, Registry
from ..reports.content import printable


def show_listing() -> None:
    registry, console = Registry(), Console()
    for catalogue in (registry.backends, registry.workloads):
        console.print(_table(catalogue, registry))
        console.print()
    console.print("dynamo:NAME is any backend that is registered with Dynamo.")
    console.print("attention:NAME is any attention backend of diffusers.")
    console.print("Backends of different kinds stack, as in int8-linear+inductor-regional.")
    console.print("A Hub name, a model's folder and file.py:function are workloads too.")
    for problem in registry.problems:
        console.print(Text(printable(f"Broken plugin {problem}"), "red"), soft_wrap=True)


def _environment_note(spec: Any) -> str:
    environment = getattr(spec, "environment", None)
    if environment is None:
        return ""
    size = f" ({environment.size_gb:g} GB)" if environment.size_gb else ""
    return f" in an environment of its own{size}"


def _table(catalogue: Catalogue[Any], registry: Registry) -> Table:
    table = Table(
        Column(catalogue.kind, no_wrap=True),
        Column("origin", no_wrap=True),
        Column("status", overflow="fold"),
        Column("description", overflow="fold"),
        box=None,
        pad_edge=False,
    )
    for name, spec in catalogue.items():
        stages = [registry.backend(each) or spec for each in getattr(spec, "stages", ())] or [spec]
        reason = next(filter(None, map(why_unavailable, stages)), None)
        status = f"unavailable: {reason}" if reason else "available" + _environment_note(spec)
        cells = (name, catalogue.origins[name], status, spec.description)
        table.add_row(*(Text(printable(cell)) for cell in cells))
    return table
