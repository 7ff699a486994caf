"""The end of a run: one table, the verdict and the line to deploy, or with `verbose` everything."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence
from functools import partial

from rich.console import Console

from .. import Row, Run
from ..toolkit.results import JOBS_FOLDER, PAGE_FILE, file_of
from .content import (
    counted,
    figure_columns,
    heading,
    printable,
    remarks,
    speedup_note,
    summary_columns,
)
from .deploy import deploy_line, deploy_lines
from .grid import laid_out
from .incidents import incidents
from .sheets import breakdown, diagnosis_sheets, sheet, sheet_of
from .tuning import tuning_sheets

_MOST_KERNELS = 3
_MOST_INCIDENTS = 3
_MOST_WARNINGS = 5

Styled = tuple[str, str | None]


def show(run: Run, console: Console, verbose: bool = False) -> None:
    for text, style in _paragraphs(run, console.width, verbose):
        console.out(text, style=style, highlight=False)


def render(run: Run, verbose: bool = False) -> str:
    paragraphs = _paragraphs(run, shutil.get_terminal_size().columns, verbose)
    return "".join(f"{text}\n" for text, _ in paragraphs)


render_verbose = partial(render, verbose=True)


def render_plan(run: Run, width: int) -> str:
    plan = "may be searched" if run.tuning else "will run"
    lines = [
        [row.label, row.case_label, row.reason if row.status == "unavailable" else plan]
        for row in run.results
    ]
    table = laid_out(sheet("", dict.fromkeys(("backend", "case", "plan"), False), lines), width)
    workers = sum(
        run.config["backends"][row.backend].get("repeats", run.config["run"]["repeats"])
        for row in run
        if row.status != "unavailable"
    )
    total = (
        f"{counted(len(lines), 'row')}, {counted(workers, 'worker')}. " if not run.tuning else ""
    )
    return "\n".join([*table, "", f"{total}Nothing was run.", ""])


def _paragraphs(run: Run, width: int, verbose: bool) -> Iterator[Styled]:
    def wrapped(text: str) -> str:
        return textwrap.fill(text, width, break_on_hyphens=False, break_long_words=False)

    if notes := list(_notes(run, verbose)):
        yield from (*notes, ("", None))
    verdicts = run.verdict.cases if run.verdict else {}
    for label, rows in run.by_case().items():
        if verbose:
            lines = [heading(rows), *_details(rows, width)]
        else:
            if run.tuning:  # it tries every stage, though many cannot take the model
                rows = [row for row in rows if row.status != "unavailable"] or rows
            table = laid_out(sheet_of(summary_columns(rows), rows), width)
            lines = [wrapped(heading(rows, is_brief=True)), *table]
        if note := speedup_note(rows):
            lines.append(wrapped(note))
        yield "\n".join([*lines, ""]), None
        if label in verdicts:
            yield wrapped(printable(verdicts[label].text)) + "\n", "bold"
    for each in tuning_sheets(run) if verbose else ():
        yield "\n".join([*laid_out(each, width), ""]).removeprefix("\n"), None
    if run.verdict:
        yield wrapped(printable(run.verdict.text)), "bold"
        if code := deploy_lines(run, run.verdict, run.results) if verbose else deploy_line(run):
            yield "\n" + code, None


def _notes(run: Run, verbose: bool) -> Iterator[Styled]:
    """They go before the table, so that the answer is what stays on the screen."""
    warnings = 0
    for remark, row in remarks(run):
        warnings += not row
        is_routine = run.tuning and row and not row.is_baseline and row.status != "failed"
        if verbose or not (is_routine or (not row and warnings > _MOST_WARNINGS)):
            log = _pointer_to_log(run, row) if row else ""
            stop = "" if remark.endswith((".", "?")) else "."
            yield remark + stop + log, "red" if row else "yellow"
    if not verbose and (hidden := warnings - _MOST_WARNINGS) > 0:
        yield f"--verbose and the page show {counted(hidden, 'warning')} more.", "yellow"
    if run.folder and file_of(run, JOBS_FOLDER):
        yield printable(f"All figures, pictures and logs: {run.folder / PAGE_FILE}"), None


def _details(rows: Sequence[Row], width: int) -> Iterator[str]:
    yield from laid_out(sheet_of(figure_columns(rows), rows), width)
    for each in filter(None, [breakdown(rows), *diagnosis_sheets(rows, _MOST_KERNELS)]):
        yield from laid_out(each, width)
    if sentences := list(incidents(rows, _MOST_INCIDENTS)):
        yield from ("", *sentences)


def _pointer_to_log(run: Run, row: Row) -> str:
    """A result is often passed on without its logs."""
    if run.folder and row.log and file_of(run, row.log):
        return f" Log: {printable(str(run.folder / row.log))}"
    return ""
