"""Lay a sheet out in fixed-width text. Rich's tables would take minutes over a large sweep."""

import re
import textwrap
from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from .sheets import Sheet

_GAP = "  "
_LONGEST_NAME = 32


def laid_out(sheet: Sheet, width: int) -> Iterator[str]:
    """No figure is ever cut: columns that do not fit continue in a table below."""
    widths = [
        max(map(cell_len, [*title.split(), *(line[column] for line in sheet.lines)]))
        for column, title in enumerate(sheet.header)
    ]
    # A name that is then too long gets a line of its own.
    room = width - sum(widths[1:]) - len(_GAP) * len(widths[1:])
    if room >= len(sheet.header[0]):
        widths[0] = min(widths[0], room)
    elif widths[0] > _LONGEST_NAME:
        widths[0] = len(sheet.header[0])
    if sheet.title:
        yield from ("", *textwrap.wrap(sheet.title, width))
    for number, columns in enumerate(_packed(sheet, widths, width)):
        if number or not sheet.title:
            yield ""
        titles = [
            textwrap.wrap(sheet.header[column], widths[column], break_on_hyphens=False)
            for column in columns
        ]
        depth = max(map(len, titles))
        for level in zip(*([""] * (depth - len(title)) + title for title in titles), strict=True):
            yield _line(sheet, columns, widths, level)
        yield "─" * min(width, sum(widths[column] + len(_GAP) for column in columns) - len(_GAP))
        for line in sheet.lines:
            cells = [line[column] for column in columns]
            if cell_len(cells[0]) > widths[0]:
                yield from _folded(cells[0], width)
                cells[0] = ""
            yield _line(sheet, columns, widths, cells)


def _folded(name: str, width: int) -> Iterator[str]:
    """Between the stages of a stack, or between its options."""
    pieces = re.split(r"(?<=[+ ])", name)
    line = pieces[0]
    for piece in pieces[1:]:
        if cell_len((line + piece).rstrip()) > width:
            yield line.rstrip()
            line = " "
        line += piece
    yield line


def _packed(sheet: Sheet, widths: Sequence[int], width: int) -> list[list[int]]:
    tables = [[0]]
    for column in range(1, len(widths)):
        used = sum(widths[each] + len(_GAP) for each in tables[-1])
        is_closing_text = column == len(widths) - 1 and not sheet.is_numeric[column]
        if used + widths[column] > width and len(tables[-1]) > 1 and not is_closing_text:
            tables.append([0])
        tables[-1].append(column)
    return tables


def _line(sheet: Sheet, columns: Sequence[int], widths: Sequence[int], cells: Sequence[str]) -> str:
    padded = []
    for column, cell in zip(columns, cells, strict=True):
        padding = " " * (widths[column] - cell_len(cell))
        padded.append(padding + cell if sheet.is_numeric[column] else cell + padding)
    return _GAP.join(padded).rstrip()
