"""The figures in the README and the manual are those of the stored GPU run."""

import pytest

from bench_backends import load_results
from bench_backends.core.results.stats import ratio
from bench_backends.reports import html, markdown
from bench_backends.reports.commands import repeat_command
from bench_backends.reports.content import figure, speedup_text
from support import ROOT

RUN = load_results(ROOT / "docs/figures/flux-dev")
HARNESS_PHASES = ("build", "capture", "reference", "checks", "save", "image", "exit")


def prose(page):
    return " ".join((ROOT / page).read_text().split())


def test_readme_shows_the_chart_the_table_and_the_verdict():
    assert html.render_chart(RUN) == (RUN.folder / "chart.svg").read_text()
    heading, table, *_, verdict = markdown.render(RUN).partition("\n\n```")[0].split("\n\n")
    assert f"{heading}\n\n{table}\n\n{verdict}" in (ROOT / "README.md").read_text()


def test_readme_explains_each_row_with_a_fault_or_a_warning():
    caveats = prose("README.md").partition(RUN.verdict.text)[2].partition("## ")[0]
    flawed = [row.backend for row in RUN if row.reason or row.warnings]
    assert [name for name in flawed if f"`{name}`" not in caveats] == RUN.warnings == []


def test_figures_page_has_the_command():
    # A plugin's default options are spelt out only where it is not installed.
    lines = [line for line in repeat_command(RUN).splitlines() if "torchao-fp8.options" not in line]
    assert "\n".join(lines) in (ROOT / "docs/figures.md").read_text()


def test_figures_page_quotes_the_run():
    rows = [row for row in RUN if row.status == "ok"]
    harness_s = [sum(row.phases_s.get(phase, 0) for phase in HARNESS_PHASES) for row in rows]
    torchao_ms = RUN["torchao-fp8"].step.samples_ms
    for claim in (
        f"took {min(harness_s):.1f} to {max(harness_s):.1f} s",
        f"{RUN['eager'].clock_mhz:.0f} MHz for eager, and {RUN['fused'].clock_mhz:.0f} MHz for",
        f"from {min(torchao_ms):.0f} to {max(torchao_ms):.0f} ms",
        f"`aoti` had compiled for {RUN['aoti'].phases_s['compile']:.0f} s",
    ):
        assert claim in prose("docs/figures.md")


def speed_against(other, row):
    speed = ratio(other.step.estimate, row.step.estimate)
    return "-" if row is other else speedup_text(speed.value, speed.interval)


def peak_less_text_encoders(row):
    counts = row.model["parameters"]
    bfloat16_bytes = 2 * (counts["text_encoder"] + counts["text_encoder_2"])
    return figure((row.peak_memory_bytes - bfloat16_bytes) / 2**30)


@pytest.mark.parametrize("backend", ["fused", "fused-fp8", "inductor"])
def test_fused_page_has_the_runs_column(backend):
    table = (ROOT / "docs/fused.md").read_text().partition("## How fast")[2].partition("## ")[0]
    header, _, *lines = (line.split("|") for line in table.splitlines() if line.startswith("|"))
    column = header.index(f" `{backend}` ")
    row, profile = RUN[backend], RUN[backend].profile
    floor_ms = profile.groups_ms["matmul"] + profile.groups_ms["attention"]
    assert [cells[column].strip() for cells in lines] == [
        speed_against(RUN["inductor-regional"], row),
        speed_against(RUN["inductor"], row),
        *(figure(profile.groups_ms[group]) for group in ("matmul", "attention", "rest")),
        figure(profile.idle_ms),
        f"{profile.step_ms / floor_ms - 1:.1%}",
        peak_less_text_encoders(row),
    ]
    assert f"(eager: {peak_less_text_encoders(RUN['eager'])})" in table
