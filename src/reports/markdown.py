"""A run as Markdown, for a README or a pull request."""

import re
from collections.abc import Iterable, Iterator

from .. import Run
from .content import figure_columns, heading, printable, remarks, speedup_note
from .deploy import deploy_lines
from .incidents import incidents
from .sheets import Sheet, breakdown, diagnosis_sheets, sheet_of
from .tuning import tuning_sheets

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$#@!]|(?<=:)/(?=/)|(?<=www)\.|^[-+](?= )|(?<=^\d)[.)](?= )")
_MOST_KERNELS = 5
_MOST_INCIDENTS = 10


def render(run: Run) -> str:
    return "\n\n".join(filter(None, _paragraphs(run))) + "\n"


def table(sheet: Sheet) -> str:
    lines = [
        _line(map(escaped, sheet.header)),
        _line("---:" if is_numeric else "---" for is_numeric in sheet.is_numeric),
        *(_line(map(escaped, line)) for line in sheet.lines),
    ]
    return "\n".join([f"{sheet.title}:\n", *lines] if sheet.title else lines)


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {escaped(item)}" for item in items)


def escaped(text: str) -> str:
    return _MARKUP.sub(lambda found: "\\" + found[0], printable(text))


def _paragraphs(run: Run) -> Iterator[str]:
    verdicts = run.verdict.cases if run.verdict else {}
    for label, rows in run.by_case().items():
        yield escaped(heading(rows))
        yield table(sheet_of(figure_columns(rows), rows))
        yield escaped(speedup_note(rows))
        if parts := breakdown(rows):
            yield table(parts)
        yield from map(table, diagnosis_sheets(rows, _MOST_KERNELS))
        yield bullets(incidents(rows, _MOST_INCIDENTS))
        if label in verdicts:
            yield f"**{escaped(verdicts[label].text)}**"
    yield from map(table, tuning_sheets(run))
    yield bullets(remark for remark, _ in remarks(run))
    if run.verdict:
        yield f"**{escaped(run.verdict.text)}**"
        if code := deploy_lines(run, run.verdict, run.results):
            fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", code))])
            yield f"{fence}python\n{code}\n{fence}"


def _line(values: Iterable[str]) -> str:
    return f"| {' | '.join(values)} |"
