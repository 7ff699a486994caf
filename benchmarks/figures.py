"""Write the docs' tables from the results that are stored under docs/figures.

A table stands between `<!-- figures: NAME -->` and `<!-- end -->`.
"""

import json
import re
import runpy
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from bench_backends import Row, Run, load_results
from bench_backends.reports import markdown
from bench_backends.reports.content import BACKEND, COST, SPEED, figure, heading, remarks
from bench_backends.reports.sheets import sheet, sheet_of
from bench_backends.toolkit.results import REPEAT_FILE, fastest_first, repeat_config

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


def _is_stock(row: Row) -> bool:
    return row.use.startswith(("inductor", "aoti"))


_CLASSES: dict[str, Callable[[Row], bool]] = {
    "Best stock compiler": _is_stock,
    "Our best lossless": lambda row: not (row.lossy or row.is_baseline or _is_stock(row)),
    "Our best lossy": lambda row: row.lossy and "torchao" not in row.use,
}


def headline(runs: Sequence[Run]) -> str:
    lines = []
    for run in runs:
        rows = fastest_first([row for row in run if row.status == "ok"])
        eager = next(row for row in rows if row.is_baseline)
        card = eager.environment["device"].split()[1]
        best = [next(filter(belongs, rows), None) for belongs in _CLASSES.values()]
        cells = [
            row and f"{_seconds(row)}, {row.pipeline_speedup:.2f}x: {row.label}" for row in best
        ]
        lines.append(
            [f"{eager.workload}, {eager.params['steps']} steps", card, _seconds(eager), *cells]
        )
    return markdown.table(
        sheet("", dict.fromkeys(("Model", "Card", "Eager", *_CLASSES), False), lines)
    )


def _seconds(row: Row) -> str:
    assert row.pipeline
    return f"{figure(row.pipeline.median_ms / 1000)} s"


def _sections(runs: Sequence[Run]) -> Iterator[str]:
    columns = [BACKEND, *(column for column in (*SPEED, *COST) if column.title in _COLUMNS)]
    for run in runs:
        yield f"### {run.results[0].workload}"
        targets = dict.fromkeys(name for row in run for name in row.applied_to)
        repeats = max(row.repeats for row in run)
        workers = f"Up to {repeats} workers" if repeats > 1 else "One worker"
        facts = f" Compiled: {', '.join(targets)}. {workers} for each row."
        yield markdown.escaped(heading(run.results) + facts)
        yield markdown.table(sheet_of(columns, run.results))
        yield markdown.bullets(text for text, _ in remarks(run))


def current_files() -> dict[Path, str]:
    runs = [load_results(folder) for folder in sorted(STORE.glob("*/"))]
    kernels = runpy.run_path(str(ROOT / "benchmarks/kernel_speeds.py"))["table"]
    tables = {
        "headline": headline(runs),
        "runs": "\n\n".join(filter(None, _sections(runs))),
        "kernels": kernels(json.loads((STORE / "kernels.json").read_bytes())),
    }
    pages = {
        page: _TABLE.sub(
            lambda found: f"{found[1]}{tables[found[2]]}\n{found[3]}", page.read_text()
        )
        for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    }
    return pages | {run.folder / REPEAT_FILE: repeat_config(run) for run in runs if run.folder}


if __name__ == "__main__":
    for file, text in current_files().items():
        file.write_text(text)
