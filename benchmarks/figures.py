"""Write the docs' tables from the results that are stored under docs/figures.

A table stands between `<!-- figures: NAME -->` and `<!-- end -->`.
"""

import json
import re
import runpy
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from bench_backends import Row, Run, load_results
from bench_backends.reports import markdown
from bench_backends.reports.content import BACKEND, COST, SPEED, Column, figure, heading, remarks
from bench_backends.reports.sheets import sheet, sheet_of
from bench_backends.toolkit.results import REPEAT_FILE, fastest_first, repeat_config, request_ms

ROOT = Path(__file__).parent.parent
STORE = ROOT / "docs/figures"

_TABLE = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_COLUMNS = (
    "generation s",
    "speed-up",
    "step ms",
    "step speed-up",
    "compile s",
    "peak GiB",
    "error",
)
_EAGER, _STOCK, _TORCHAO = "Eager", "Best stock compiler", "torchao-fp8"
_LOSSLESS, _LOSSY = "Ours, lossless", "Ours, 8 bits"
_CLASSES = (_EAGER, _STOCK, _TORCHAO, _LOSSLESS, _LOSSY)
_PARTS_OF_A_REQUEST = {
    "request": "request, ms",
    "new_length": "of a new length",
    "step": "its last step",
    "decode": "its decode",
}
_SERVING = {
    "loras": {
        "step_ms": ("step ms", ".1f"),
        "step_with_lora_ms": ("with the LoRA", ".1f"),
        "lora_cost": ("its cost", ".1%"),
        "first_lora_adds_s": ("the first LoRA adds, s", ".1f"),
        "next_lora_adds_s": ("a later one", ".2f"),
    },
    "offload": {
        "resident_ms": ("step on the card, ms", ".1f"),
        "copy_ms": ("copy alone", ".1f"),
        "streamed_ms": ("streamed", ".1f"),
        "diffusers_ms": ("diffusers' streamed", ".0f"),
        "speedup_over_diffusers": ("speed-up over that", ".1f"),
    },
    "without_hopper": {
        "eager_ms": ("eager step ms", ".1f"),
        "step_ms": ("step ms", ".1f"),
        "speedup": ("speed-up", ".2f"),
    },
}


def _class_of(row: Row) -> str:
    if row.is_baseline:
        return _EAGER
    if "torchao" in row.use:
        return _TORCHAO
    if row.use.startswith(("inductor", "aoti")):
        return _STOCK
    return _LOSSY if row.lossy else _LOSSLESS


def headline(runs: Sequence[Run]) -> str:
    """The fastest correct row of each class, with our ratio to the stock compiler."""
    lines = []
    for run in runs:
        rows = fastest_first([row for row in run if row.status == "ok"])
        best = {_class_of(row): request_ms(row) / 1000 for row in reversed(rows)}
        cells = {name: f"{figure(seconds)} s" for name, seconds in best.items()}
        for name in best.keys() & {_LOSSLESS, _LOSSY}:
            cells[name] += f" ({best[_STOCK] / best[name]:.2f}x)"
        model = f"{rows[0].workload}, {rows[0].params['steps']} steps"
        lines.append([model, *map(cells.get, _CLASSES)])
    return markdown.table(sheet("", {"Model": False} | dict.fromkeys(_CLASSES, True), lines))


def all_rows(runs: Sequence[Run]) -> str:
    """Every row behind the headline, in one table."""
    columns = _columns(("speed-up", "step ms", "peak GiB", "error"))
    lines = [
        [row.workload if row.is_baseline else "", *(column.cell(row) for column in columns)]
        for run in runs
        for row in run
    ]
    header = {"model": False} | {column.title: column is not BACKEND for column in columns}
    return markdown.table(sheet("", header, lines))


def _columns(titles: Sequence[str]) -> list[Column]:
    return [BACKEND, *(column for column in (*SPEED, *COST) if column.title in titles)]


def _sections(runs: Sequence[Run]) -> str:
    return "\n\n".join(filter(None, _paragraphs(runs)))


def _paragraphs(runs: Sequence[Run]) -> Iterator[str]:
    columns = _columns(_COLUMNS)
    for run in runs:
        yield f"### {run.results[0].workload}"
        targets = dict.fromkeys(name for row in run for name in row.applied_to)
        repeats = max(row.repeats for row in run)
        workers = f"Up to {repeats} workers" if repeats > 1 else "One worker"
        facts = f" Compiled: {', '.join(targets)}. {workers} for each row."
        yield markdown.escaped(heading(run.results) + facts)
        yield markdown.table(sheet_of(columns, run.results))
        yield markdown.bullets(text for text, _ in remarks(run))


def time_to_answer(run: Run) -> str:
    def line(label: str, rows: Sequence[Row]) -> list[str]:
        total = sum(seconds for row in rows for seconds in row.phases_s.values())
        compiling = sum(row.compile_s or 0 for row in rows)
        return [label, *(f"{each:.0f}" for each in (total, compiling, total - compiling))]

    lines = [*(line(row.label, [row]) for row in run), line("all", run.results)]
    header = {"worker": False, "in all, s": True, "compiling": True, "the rest": True}
    return f"{markdown.escaped(heading(run.results))}\n\n{markdown.table(sheet('', header, lines))}"


def serving(figures: Sequence[Mapping[str, Any]], columns: Mapping[str, tuple[str, str]]) -> str:
    """Of the lines from `serving.py` that have these keys. Each has a title and a format."""
    lines = [
        [each["backend"], *(format(each[key], spec) for key, (_, spec) in columns.items())]
        for each in figures
        if each.keys() >= columns.keys()
    ]
    header = {"backend": False} | {title: True for title, _ in columns.values()}
    return markdown.table(sheet("", header, lines))


def requests(figures: Sequence[Mapping[str, Any]]) -> str:
    """Of the lines from `whole_requests.py`. The first of each run names its case."""
    lines, before = [], None
    for each in figures:
        case = _case_of(each)
        cells = [
            f"{each[ms]:,.{int(each[ms] < 100)}f} ({each[f'{part}_speedup']:.2f}x)"
            if ms in each
            else ""
            for part in _PARTS_OF_A_REQUEST
            for ms in [f"{part}_ms"]
        ]
        lines.append(["" if case == before else case, each["backend"], *cells])
        before = case
    header = {"case": False, "backend": False} | dict.fromkeys(_PARTS_OF_A_REQUEST.values(), True)
    return markdown.table(sheet("", header, lines))


def steps(figures: Sequence[Mapping[str, Any]]) -> str:
    """Of the lines from `steps.py`, with a row for each run."""
    columns = dict.fromkeys(each["backend"] for each in figures)
    lines = []
    for case, rows in groupby(figures, _case_of):
        cells = {
            each["backend"]: f"{each['step_ms']:,.1f} ({each['speedup']:.2f}x; {each['error']:.3f})"
            for each in rows
        }
        lines.append([case, *(cells.get(name, "") for name in columns)])
    names = (re.sub(r".+\+", "8-bit stages, ", name) for name in columns)
    return markdown.table(sheet("", {"case": False} | dict.fromkeys(names, True), lines))


def _case_of(line: Mapping[str, Any]) -> str:
    options = [f"{name} {value}" for name, value in line["options"].items()]
    return ", ".join([line["workload"], *options, *(["editing"] if line.get("edit") else [])])


def _lines_of(file: str) -> list[dict[str, Any]]:
    return [*map(json.loads, (STORE / file).read_bytes().splitlines())]


def _runs_in(group: str) -> list[Run]:
    return [load_results(file.parent) for file in sorted((STORE / group).glob("*/results.json"))]


def current_files() -> dict[Path, str]:
    runs, compilers, [answer] = map(_runs_in, ("", "compilers", "answer"))
    served = _lines_of("serving.jsonl")
    kernels = runpy.run_path(str(ROOT / "benchmarks/kernel_speeds.py"))["table"]
    tables = {
        "headline": headline(runs),
        "runs": all_rows(runs),
        "compilers": _sections(compilers),
        "answer": time_to_answer(answer),
        **{name: serving(served, columns) for name, columns in _SERVING.items()},
        "requests": requests(_lines_of("requests.jsonl")),
        "steps": steps(_lines_of("steps.jsonl")),
        "kernels": kernels(json.loads((STORE / "kernels.json").read_bytes())),
    }
    pages = {
        page: _TABLE.sub(
            lambda found: f"{found[1]}{tables[found[2]]}\n{found[3]}", page.read_text()
        )
        for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    }
    stored = (*runs, *compilers, answer)
    return pages | {run.folder / REPEAT_FILE: repeat_config(run) for run in stored if run.folder}


if __name__ == "__main__":
    for file, text in current_files().items():
        file.write_text(text)
