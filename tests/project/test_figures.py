"""The figures in the README and the manual are those of the stored GPU runs."""

import json
import re
import runpy
import shlex
import tomllib
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from bench_backends import load_results
from bench_backends.cli.app import app
from bench_backends.core.config.settings import parse_config
from bench_backends.core.config.sources import read_assignment
from bench_backends.core.planning import checking
from bench_backends.core.planning.planner import Planner
from bench_backends.core.protocol import Gpu, ProbeReport
from bench_backends.core.registry import Registry
from bench_backends.core.results.stats import ratio
from bench_backends.core.results.verdict import decide
from bench_backends.reports import html, markdown
from bench_backends.reports.content import BACKEND, COST, SPEED, figure, speedup_text
from bench_backends.reports.sheets import sheet_of
from bench_backends.toolkit.results import repeat_config
from support import ROOT, doc_commands

RUNS = {folder.name: load_results(folder) for folder in sorted(ROOT.glob("docs/figures/*/"))}
RUN = RUNS["flux-dev"]
PROFILED = ["fused", "fused-fp8", "inductor-regional"]
BEYOND_THE_HEADLINE = [
    ("flux-dev-inductor", "aoti-regional"),
    ("flux-dev-inductor", "inductor"),
    ("flux-dev-tuned", "inductor-max-autotune"),
]
HARNESS_PHASES = ("build", "capture", "reference", "checks", "save", "image", "exit")


def prose(page):
    return " ".join((ROOT / page).read_text().split())


def section_of(page, start):
    return (ROOT / page).read_text().partition(start)[2].partition("\n## ")[0]


def table_in(section):
    lines = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("|")]
    header, _, *body = ([cell.strip(" `") for cell in line] for line in lines)
    return header, body


def card_of(run):
    return run.setup["device"].split()[1]


def test_readme_shows_the_chart_the_table_and_the_verdict():
    assert html.render_chart(RUN) == (RUN.folder / "chart.svg").read_text()
    heading, table, *_, verdict = markdown.render(RUN).partition("\n\n```")[0].split("\n\n")
    section = section_of("README.md", f"## FLUX.1-dev on an {card_of(RUN)}")
    assert f"{heading}\n\n{table}\n\n{verdict}" in section


def test_readme_explains_each_row_with_a_fault_or_a_warning():
    caveats = prose("README.md").partition(RUN.verdict.text)[2].partition("## ")[0]
    flawed = [row.backend for row in RUN if row.reason or row.warnings]
    assert [name for name in flawed if f"`{name}`" not in caveats] == RUN.warnings == []


def test_readme_says_what_the_generations_leave_open():
    ranking = decide(RUN.results).lossless
    [rival] = ranking.too_noisy
    claim = f"too noisy to say whether `{ranking.fastest}` is faster than `{rival}`"
    assert claim in prose("README.md")


@pytest.mark.parametrize("name", RUNS)
def test_figures_page_has_the_command(name, monkeypatch):
    typed = []

    def note(_, assignments, settings, options):
        flags = {"run": settings, "workload": options}
        given = {t: {k: v for k, v in flags[t].items() if v is not None} for t in flags}
        typed.append([*map(read_assignment, assignments), given])
        return RUNS[name]

    def planned(*layers):
        """Plugins that are not installed here cannot be planned, so only their repeats count."""
        config = parse_config(*layers)
        names = [each for each in config.run.backends if each in registry.backends]
        tables = {each: table for each, table in config.backends.items() if each in names}
        known = replace(config, run=replace(config.run, backends=names), backends=tables)
        repeats = {each: table.repeats for each, table in config.backends.items() if table.repeats}
        plan = Planner(known, registry, print).plan(Gpu("a card", 0))
        return config.run, repeats, [cell.id for cell in plan.cells]

    registry = Registry()
    monkeypatch.setattr("bench_backends.cli.run.run_comparison", note)
    monkeypatch.setattr(checking, "probe", lambda *_, **__: ProbeReport())
    for command in doc_commands("docs/figures.md"):
        if command.startswith("bench-backends --config"):
            CliRunner().invoke(app, shlex.split(command)[1:])
    stored = planned(tomllib.loads(repeat_config(RUNS[name])))
    assert stored in [planned(*layers) for layers in typed]


@pytest.mark.parametrize("name", sorted(RUNS.keys() - {"flux-dev"}))
def test_figures_page_has_the_table_of_a_run_that_the_readme_lacks(name):
    section = section_of("docs/figures.md", f"`docs/figures/{name}`")
    titles = ("generation s", "step ms", "compile s", "peak GiB", "error")
    columns = [BACKEND, *(column for column in (*SPEED, *COST) if column.title in titles)]
    measured = [row for row in RUNS[name] if row.status == "ok"]
    assert markdown.table(sheet_of(columns, measured)) in section
    for row in RUNS[name]:
        assert (row.status == "ok" and not row.warnings) or f"`{row.backend}`" in section
    for warning in RUNS[name].warnings:
        assert re.search(r"drifted by [\d.]+% between workers", warning)[0] in section


def test_figures_page_quotes_the_runs():
    rows = [row for row in RUN if row.status == "ok"]
    harness_s = [sum(row.phases_s.get(phase, 0) for phase in HARNESS_PHASES) for row in rows]
    wider = RUNS["flux-dev-inductor"]
    torchao_ms = wider["torchao-fp8"].step.samples_ms
    for claim in (
        f"took {min(harness_s):.1f} to {max(harness_s):.1f} s",
        f"{RUN['eager'].clock_mhz:.0f} MHz for eager, and {RUN['fused'].clock_mhz:.0f} MHz for",
        f"from {min(torchao_ms):.0f} to {max(torchao_ms):.0f} ms",
        f"finished in {RUN['aoti'].compile_s:.0f} s",
        f"`aoti` had compiled for {wider['aoti'].phases_s['compile']:.0f} s",
    ):
        assert claim in prose("docs/figures.md")


def speed_against(other, timing):
    speed = ratio(other.estimate, timing.estimate)
    return speedup_text(speed.value, speed.interval)


def test_fused_page_compares_it_with_each_rival_within_one_run():
    rivals = [
        ("flux-dev", "inductor-regional"),
        ("flux-dev", "aoti"),
        ("hunyuan-dit", "inductor-regional"),
        ("flux-dev-h200", "inductor-regional"),
        ("flux-dev-inductor", "inductor-regional"),
        *BEYOND_THE_HEADLINE,
    ]
    pairs = [(name, RUNS[name][backend], RUNS[name]["fused"]) for name, backend in rivals]
    section = section_of("docs/fused.md", "## How fast")
    assert table_in(section)[1] == [
        [
            name,
            card_of(RUNS[name]),
            rival.backend,
            speed_against(rival.step, fused.step),
            speed_against(rival.pipeline, fused.pipeline),
        ]
        for name, rival, fused in pairs
    ]
    regional, torchao = (
        speed_against(RUN[rival].step, RUN["fused-fp8"].step)
        for rival in ("inductor-regional", "torchao-fp8")
    )
    assert (
        f"`fused-fp8` is {regional} as fast as under `inductor-regional`, "
        f"and {torchao} as fast as under `torchao-fp8`"
    ) in " ".join(section.split())


def test_fused_page_quotes_each_precision():
    run = RUNS["flux-dev-h200"]
    for name in ("fused", "fused-fp8", "fused-int8"):
        speed = speed_against(run["inductor-regional"].step, run[name].step)
        assert re.search(f"{speed} (as fast )?under `{name}`", prose("docs/fused.md"))


def test_kernels_page_has_the_stored_table():
    table = runpy.run_path(ROOT / "benchmarks/kernels.py")["table"]
    stored = json.loads((ROOT / "docs/figures/kernels.json").read_text())
    assert table(stored) in (ROOT / "docs/kernels.md").read_text()


def test_readme_quotes_the_other_runs():
    def speed(name, rival):
        return f"{RUNS[name][rival].step.median_ms / RUNS[name]['fused'].step.median_ms:.2f}x"

    assert table_in(section_of("README.md", "in its own run:"))[1] == [
        [rival, figure(RUNS[name][rival].compile_s), speed(name, rival)]
        for name, rival in BEYOND_THE_HEADLINE
    ]
    hunyuan = speed("hunyuan-dit", "inductor-regional")
    assert f"HunyuanDiT, a step under `fused` is {hunyuan} as fast" in prose("README.md")


def peak_less_text_encoders(row):
    counts = row.model["parameters"]
    bfloat16_bytes = 2 * (counts["text_encoder"] + counts["text_encoder_2"])
    return figure((row.peak_memory_bytes - bfloat16_bytes) / 2**30)


@pytest.mark.parametrize("backend", PROFILED)
def test_fused_page_has_the_runs_column(backend):
    section = section_of("docs/fused.md", "## Where a step of FLUX goes")
    header, lines = table_in(section)
    row, profile = RUN[backend], RUN[backend].profile
    floor_ms = profile.groups_ms["matmul"] + profile.groups_ms["attention"]
    assert [cells[header.index(backend)] for cells in lines] == [
        *(figure(profile.groups_ms[group]) for group in ("matmul", "attention", "rest")),
        figure(profile.idle_ms),
        f"{profile.step_ms / floor_ms - 1:.1%}",
        peak_less_text_encoders(row),
    ]
    assert f"(eager: {peak_less_text_encoders(RUN['eager'])})" in section


def test_fused_page_says_how_far_a_trace_is_from_the_timed_step():
    gap = max(abs(RUN[name].profile.step_ms / RUN[name].step.median_ms - 1) for name in PROFILED)
    assert f"the timed step by up to {gap:.1%}" in prose("docs/fused.md")
