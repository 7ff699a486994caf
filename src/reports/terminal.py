"""The table at the end of a run."""

from collections.abc import Sequence
from io import StringIO
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..core.results import Run
from .content import (
    BACKEND,
    COST,
    SPEED,
    Column,
    cells,
    heading,
    identity_columns,
    printable,
    remarks,
)

_UNLIMITED = 10_000


def show(run: Run, console: Console, folder: Path | None = None) -> None:
    """`folder` is where the run is stored, if its logs are to be pointed to."""
    console.print(Text(heading(run)), soft_wrap=True)
    for columns in _column_groups(run, console):
        console.print()
        # A table too wide for the terminal wraps there; squeezing it would cut digits off.
        table = _table(run, columns)
        table.width = _width(table, console)
        console.print(table, crop=False)
    console.print()
    for remark, row in remarks(run):
        log = f" Log: {printable(str(folder / row.log))}" if folder and row and row.log else ""
        stop = "" if remark.endswith((".", "?")) else "."
        console.print(Text(remark + stop + log, "red" if row else "yellow"), soft_wrap=True)
    if folder:
        console.print(Text(printable(f"Results, images and logs: {folder}")), soft_wrap=True)
    if run.verdict:
        console.print(Text(printable(run.verdict.text), "bold"), soft_wrap=True)


def render(run: Run) -> str:
    text = StringIO()
    show(run, Console(file=text))
    return text.getvalue()


def _column_groups(run: Run, console: Console) -> list[Sequence[Column]]:
    """One table where it fits; else speed, cost and versions each in a table of their own."""
    versions = identity_columns(run.results)[1:]
    everything = [*versions, *SPEED, *COST]
    if _width(_table(run, everything), console) <= console.width:
        return [everything]
    return [group for group in (SPEED, COST, versions) if cells(group, run.results)]


def _table(run: Run, columns: Sequence[Column]) -> Table:
    content = cells([BACKEND, *columns], run.results)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for column, values in content.items():
        widest = max(map(len, [*values, *column.title.split()]))
        table.add_column(
            column.title,
            justify="right" if column.is_numeric else "left",
            max_width=widest if column.is_numeric else None,
        )
    for row, line in zip(run.results, zip(*content.values(), strict=True), strict=True):
        table.add_row(*map(Text, line), style=None if row.status == "ok" else "red")
    return table


def _width(table: Table, console: Console) -> int:
    return console.measure(table, options=console.options.update_width(_UNLIMITED)).maximum
