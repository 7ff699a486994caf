"""A run as one page that needs no network, and its main chart as a file of its own."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ... import BenchError, Row, Run, Verdict
from ...toolkit.results import REPEAT_FILE, log_end, repeat_command, repeat_config
from ..content import counted, figure_columns, heading, printable, remarks, speedup_note
from ..deploy import deploy_lines
from ..headline import headline
from ..incidents import incidents
from ..sheets import Sheet, breakdown, diagnosis_sheets, sheet, sheet_of
from ..tuning import searched, tuning_sheets
from . import charts
from .pictures import Gallery, Triptych
from .trade_offs import time_against_quality

_MOST_CASES_DRAWN = 12
_MOST_LOGS = 50
_LOG_END_CHARACTERS = 4000
_MOST_KERNELS = 10
_MOST_INCIDENTS = 50


@dataclass(frozen=True, kw_only=True)
class _Case:
    label: str
    heading: str
    verdict: str
    table: Sheet
    speedup_note: str
    breakdown: Sheet | None
    diagnosis: list[Sheet]
    incidents: list[str]
    code: str
    charts: list[charts.Chart]
    pictures: list[Triptych]
    is_noise: bool


def render(run: Run) -> str:
    verdict = run.verdict or Verdict(text="")
    by_case = run.by_case()
    gallery = Gallery(run)
    cases = [
        _case(
            run, gallery, label, rows, verdict.cases.get(label, verdict), number < _MOST_CASES_DRAWN
        )
        for number, (label, rows) in enumerate(by_case.items())
    ]
    winners = [[label, each.text] for label, each in verdict.cases.items()]
    notes = list(remarks(run))
    failures = [(text, row) for text, row in notes if row]
    return (
        _templates()
        .get_template("page.html")
        .render(
            run=run,
            headline=headline(run),
            verdict=printable(verdict.text),
            tuning=run.tuning and _tuning(run, verdict),
            cases=cases,
            cases_drawn=min(len(cases), _MOST_CASES_DRAWN),
            winners=sheet("", {"case": False, "verdict": False}, winners),
            scaling=[] if run.tuning else charts.scaling(run.results),
            failures=[
                (text, row.status, _log_end(run, row) if number < _MOST_LOGS else "")
                for number, (text, row) in enumerate(failures)
            ],
            warnings=[text for text, row in notes if not row],
            trouble=_trouble(run, len(notes) - len(failures)),
            environment=_environment(run),
            repeat_file=REPEAT_FILE,
            repeat_config=repeat_config(run),
            command=repeat_command(run),
        )
    )


def render_chart(run: Run) -> str:
    """The times of the first case, or of a tune's confirmation, as SVG."""
    rows = run.by_case()[(run.winner or run.results[0]).case_label]
    if not (chart := charts.latency(rows)).bars:
        raise BenchError("this run has no time to draw")
    return _templates().get_template("chart.svg").render(chart=chart, heading=heading(rows))


def _case(
    run: Run, gallery: Gallery, label: str, rows: list[Row], verdict: Verdict, is_drawn: bool
) -> _Case:
    return _Case(
        label=printable(label),
        heading=heading(rows),
        verdict=printable(verdict.text),
        table=sheet_of(figure_columns(rows), rows),
        speedup_note=speedup_note(rows),
        breakdown=breakdown(rows),
        diagnosis=diagnosis_sheets(rows, _MOST_KERNELS),
        incidents=list(incidents(rows, _MOST_INCIDENTS)),
        code=deploy_lines(run, verdict, rows) if is_drawn and not run.tuning else "",
        charts=charts.of_case(rows) if is_drawn else [],
        pictures=gallery.triptychs(rows) if is_drawn else [],
        is_noise=any(row.model.get("random_weights") for row in rows),
    )


def _tuning(run: Run, verdict: Verdict) -> dict[str, Any]:
    return {
        "code": deploy_lines(run, verdict, run.results),
        "chart": time_against_quality(searched(run)),
        "sheets": tuning_sheets(run),
    }


def _trouble(run: Run, warnings: int) -> str:
    not_ok = sum(row.status != "ok" for row in run)
    counts = {
        f"{not_ok} of {counted(len(run.results), 'row')} not ok": not_ok,
        counted(warnings, "warning"): warnings,
    }
    return ", ".join(text for text, count in counts.items() if count)


def _log_end(run: Run, row: Row) -> str:
    lines = log_end(run, row)[-_LOG_END_CHARACTERS:].splitlines()
    return "\n".join(map(printable, lines))


def _environment(run: Run) -> Sheet:
    facts: dict[str, dict[str, None]] = {}
    for row in run.results:
        for name, value in row.environment.items():
            is_several = isinstance(value, list | dict)
            text = ", ".join(map(str, value)) if is_several else str(value or "")
            facts.setdefault(name.replace("_", " "), {})[text] = None
    lines = [[name, "; ".join(filter(None, values))] for name, values in facts.items()]
    lines += [["bench-backends", run.version], ["started", run.started]]
    return sheet("", {"fact": False, "value": False}, [line for line in lines if line[1]])


@cache
def _templates() -> Environment:
    return Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
