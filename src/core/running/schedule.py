"""The order in which rows take their turns."""

from collections.abc import Callable, Sequence
from itertools import groupby
from statistics import median
from typing import NamedTuple

from ..planning.plan import Cell
from ..results.model import Row


class Turn(NamedTuple):
    cell: Cell
    repeat: int


def turns_of(cells: Sequence[Cell], repeats: int, quickest_first: bool) -> list[Turn]:
    """Rows that are compared alternate, so that slow drift of the machine reaches all alike."""
    runnable = (cell for cell in cells if not cell.backend.unavailable)
    cases = [list(group) for _, group in groupby(runnable, key=lambda cell: id(cell.case))]
    if not quickest_first:
        return [turn for case in cases for turn in _in_rounds(case, repeats)]
    costed = [(cost, cell) for case in cases for cost, cell in _with_costs(case)]
    costed.sort(key=lambda pair: pair[0])
    return _in_rounds([cell for _, cell in costed], repeats)


def _in_rounds(cells: Sequence[Cell], repeats: int) -> list[Turn]:
    turns = (Turn(cell, n + 1) for cell in cells for n in range(cell.backend.repeats(repeats)))
    return sorted(turns, key=lambda turn: turn.repeat)


def _with_costs(case: Sequence[Cell]) -> list[tuple[float, Cell]]:
    """Eager goes just before the case's first compiler, or a short budget would buy only eager."""
    costs = [cell.backend.stack.compile_cost for cell in case if not cell.backend.stack.is_baseline]
    first = min(costs, default=0)
    return [
        (first if c.backend.stack.is_baseline else c.backend.stack.compile_cost, c) for c in case
    ]


def estimator(measured: Sequence[tuple[Cell, Row]]) -> Callable[[Cell], float] | None:
    """Of the life of a cell's worker, from the rows that ended well."""
    if not measured:
        return None
    known_s = {cell.id: row.worker_s for cell, row in measured}
    around_s = median(row.worker_s - (row.compile_s or 0) for _, row in measured)
    scales = [(row.compile_s or 0) / cost for cell, row in measured if (cost := _cost(cell))]
    scale = median(scales or [1])
    return lambda cell: known_s.get(cell.id) or around_s + scale * _cost(cell)


def _cost(cell: Cell) -> float:
    return 0 if cell.backend.stack.is_baseline else cell.backend.stack.compile_cost
