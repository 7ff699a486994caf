"""The tables in the README and the manual are those of the stored GPU runs."""

import runpy

import pytest

from bench_backends import compare, load_results
from support import ROOT, pipeline_row, run_of, timing, with_plugin

SCRIPT = runpy.run_path(ROOT / "benchmarks/figures.py")


def test_the_docs_are_current():
    files = SCRIPT["current_files"]()
    assert sum(text.count("<!-- figures: ") for text in files.values()) >= 3
    stale = [file.name for file, text in files.items() if file.read_text() != text]
    assert not stale, "run python benchmarks/figures.py"


def test_the_headline_takes_the_fastest_correct_row_of_each_class():
    shared = {"params": {"steps": 4}}
    rows = [
        pipeline_row("eager", 1000, **shared),
        pipeline_row("inductor", 800, **shared),
        pipeline_row("graphs", 625, use="inductor-regional", **shared),
        pipeline_row("fused", 400, new_length=timing(500), **shared),
        pipeline_row("torchao-fp8", 200, lossy=True, **shared),
        pipeline_row("fused-fp8", 100, lossy=True, status="inaccurate", **shared),
        pipeline_row("fused-int8", 250, lossy=True, **shared),
    ]
    assert SCRIPT["headline"]([run_of(*rows)]).splitlines()[-1].strip("| ").split(" | ") == [
        "toy, 4 steps",
        "1.00 s",
        "0.625 s",
        "0.200 s",
        "0.500 s (1.25x)",
        "0.250 s (2.50x)",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "folder",
    [file.parent for file in sorted(ROOT.glob("docs/figures/**/results.json"))],
    ids=lambda each: f"{each.parent.name}/{each.name}",
)
def test_a_stored_runs_file_plans_its_rows(folder, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(with_plugin(tmp_path, "torchao"))
    planned = compare(config=folder / "repeat.toml", device="cpu", dry_run=True)
    stored = load_results(folder)
    assert [(r.backend, r.workload) for r in planned] == [(r.backend, folder.name) for r in stored]
