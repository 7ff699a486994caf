"""The tables at the end of a run."""

import shutil
from collections.abc import Iterator

from rich.console import Console

from .. import Row, Run
from ..toolkit.results import JOBS_FOLDER, file_of
from .content import COST, SPEED, heading, identity_columns, printable, remarks
from .deploy import deploy_lines
from .grid import laid_out
from .incidents import incidents
from .sheets import breakdown, diagnosis_sheets, sheet, sheet_of

_MOST_KERNELS = 3
_MOST_INCIDENTS = 3

Styled = tuple[str, str | None]


def show(run: Run, console: Console) -> None:
    for text, style in _paragraphs(run, console.width):
        console.out(text, style=style, highlight=False)


def render(run: Run) -> str:
    paragraphs = _paragraphs(run, shutil.get_terminal_size().columns)
    return "".join(f"{text}\n" for text, _ in paragraphs)


def render_plan(run: Run, width: int) -> str:
    lines = [
        [row.label, row.case_label, row.reason if row.status == "unavailable" else "will run"]
        for row in run.results
    ]
    table = laid_out(sheet("", dict.fromkeys(("backend", "case", "plan"), False), lines), width)
    workers = sum(
        run.config["backends"][row.backend].get("repeats", run.config["run"]["repeats"])
        for row in run
        if row.status != "unavailable"
    )
    total = f"{len(lines)} row{'s' * (len(lines) != 1)}, {workers} worker{'s' * (workers != 1)}"
    return "\n".join([*table, "", f"{total}. Nothing was run.", ""])


def _paragraphs(run: Run, width: int) -> Iterator[Styled]:
    verdicts = run.verdict.cases if run.verdict else {}
    for label, rows in run.by_case().items():
        lines = [heading(rows)]
        lines += laid_out(sheet_of([*identity_columns(rows), *SPEED, *COST], rows), width)
        for each in filter(None, [breakdown(rows), *diagnosis_sheets(rows, _MOST_KERNELS)]):
            lines += laid_out(each, width)
        if sentences := list(incidents(rows, _MOST_INCIDENTS)):
            lines += ["", *sentences]
        yield "\n".join([*lines, ""]), None
        if label in verdicts:
            yield printable(verdicts[label].text) + "\n", "bold"
    for remark, row in remarks(run):
        log = _pointer_to_log(run, row) if row else ""
        stop = "" if remark.endswith((".", "?")) else "."
        yield remark + stop + log, "red" if row else "yellow"
    if file_of(run, JOBS_FOLDER):
        yield printable(f"Report, results, images and logs: {run.folder}"), None
    if run.verdict:
        yield printable(run.verdict.text), "bold"
        if code := deploy_lines(run.verdict, run.results):
            yield "\n" + code, None


def _pointer_to_log(run: Run, row: Row) -> str:
    """A result is often passed on without its logs."""
    if run.folder and row.log and file_of(run, row.log):
        return f" Log: {printable(str(run.folder / row.log))}"
    return ""
