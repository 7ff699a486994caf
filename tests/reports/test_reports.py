import csv
from dataclasses import replace
from io import StringIO

import pytest
from rich.console import Console

from bench_backends import Diagnosis
from bench_backends.core.results.model import Incident
from bench_backends.core.running.rows import break_even
from bench_backends.reports import markdown, spreadsheet, terminal
from bench_backends.reports.content import speedup_text, time_text
from support import row, run_of, timing


def shown(run, width):
    text = StringIO()
    terminal.show(run, Console(file=text, width=width))
    return text.getvalue()


FULL = {
    "pipeline": timing(3912.0),
    "tflops": 547.0,
    "peak_share": 0.553,
    "peak_memory_bytes": 34 * 2**30,
    "energy_j": 94.2,
    "psnr_db": 41.26,
    "break_even_generations": 31,
}


@pytest.mark.parametrize("width", [40, 80, 200])
def test_no_figure_is_cut_at_any_width(width):
    text = shown(run_of(row("inductor-max-autotune", 136.04, eager_ms=185, **FULL)), width)
    for figure in (
        "136.0 ±0.1%",
        "1.36x ±0.01",
        "3.912 ±0.1%",
        "547 (55%)",
        "34.0",
        "94.2",
        "41.3",
    ):
        assert figure in text
    assert "inductor-max-autotune  ok" in text


def test_lossy_row_is_not_held_against_the_16_bit_peak():
    text = shown(run_of(row("fp8", 81, lossy=True, **FULL)), 200)
    assert "547" in text
    assert "55%" not in text


def test_tables_fit_eighty_columns():
    text = shown(run_of(row("inductor-max-autotune", 136.04, eager_ms=185, **FULL)), 80)
    tables = text.partition("Fastest")[0].splitlines()[1:]
    assert max(map(len, tables)) <= 80


def test_speed_up_within_the_noise_is_called_a_tie():
    assert "1.01x ±0.01 tie" in shown(run_of(row("a", 99)), 200)
    assert "tie" not in shown(run_of(row("a", 90)), 200)


@pytest.mark.parametrize(
    ("step_ms", "generation", "expected"),
    [
        (50, timing(500), "20"),
        (50, timing(700, half_width=0.9), "unclear"),
        (50, timing(1100, half_width=0.9), "unclear"),
        (50, timing(1100), "never"),
        (99, timing(990), "never"),
        (150, timing(1500, half_width=0.9), "never"),
    ],
)
def test_noisy_generations_do_not_say_that_a_faster_step_never_pays(step_ms, generation, expected):
    measured = row("a", step_ms, pipeline=generation)
    measured.baseline.pipeline = timing(1000)
    measured.break_even_generations = break_even(measured)
    lines = markdown.render(run_of(measured)).splitlines()
    titles, _, cells = (line.split(" | ") for line in lines if line.startswith("|"))
    assert cells[titles.index("pays off after")] == expected


def test_a_wide_tie_may_still_pay_off():
    assert " unclear " in shown(run_of(row("a", 75, half_width=0.3)), 200)


def test_users_text_stays_text():
    run = run_of(row("a|b [bold]<i>", 80, status="failed", reason="x\n# y \x1b[2J"))
    assert "a|b [bold]<i> (failed): x # y \\x1b[2J" in shown(run, 200)
    text = markdown.render(run)
    assert r"| a\|b \[bold\]\<i\> | failed |" in text
    assert "\n#" not in text


def test_long_names_and_statuses_still_fit_eighty_columns():
    swept = {"mode": "max-autotune-no-cudagraphs", "channels_last": True}
    rows = [row("inductor", 136.04, swept=swept, lossy=True, status="inaccurate", **FULL)]
    tables = shown(run_of(*rows), 80).partition("No backend")[0].splitlines()[1:]
    assert max(map(len, tables)) <= 80


def test_markdown_makes_no_link_mention_or_list_of_users_text():
    text = markdown.render(run_of(row("a", 80, warnings=["@someone #12 http://x.example `y`"])))
    assert r"\@someone \#12 http:\//x.example \`y\`" in text


def test_csv_has_plain_numbers_and_no_formula():
    rows = [
        row("=cmd|'/c calc'!A0", 80, reason='@a,"b"\nc', params={"prompt": " +1"}),
        row("b", 50),
    ]
    first, second = csv.DictReader(StringIO(spreadsheet.render(run_of(*rows))))
    assert (first["backend"], first["reason"]) == ("'=cmd|'/c calc'!A0", '\'@a,"b" c')
    assert first["params.prompt"] == "' +1"
    assert (float(second["step_ms"]), float(second["speedup"]), second["energy_j"]) == (50, 2, "")


def breaking(name, *lines, count=1):
    breaks = [Incident(reason="item", source=f"m.py:{line}", count=count) for line in lines]
    return row(name, 90, diagnosis=Diagnosis(graph_breaks=breaks))


def breaks_listed(*rows):
    return [line for line in shown(run_of(*rows), 200).splitlines() if ": graph break" in line]


def test_a_finding_that_rows_share_is_listed_once():
    assert breaks_listed(breaking("a", 1), breaking("b", 1, 2), breaking("c", 1, count=2)) == [
        "a, b: graph break at m.py:1: item",
        "b: graph break at m.py:2: item",
        "c: graph break (2 times) at m.py:1: item",
    ]


def test_a_cut_list_keeps_what_sets_a_row_apart_and_names_all_who_share():
    assert breaks_listed(breaking("a", 1, 2, 3, 4), breaking("b", 1, 2, 3, 4, 9)) == [
        "a, b: graph break at m.py:1: item",
        "a, b: graph break at m.py:2: item",
        "a, b: graph break at m.py:3: item",
        "b: graph break at m.py:9: item",
        "a, b: graph break in 1 more place",
    ]


def test_findings_that_are_cut_are_not_called_shared():
    lines = breaks_listed(breaking("a", 1, 2, 3, 4), breaking("b", 5, 6, 7, 8))
    assert lines[-2:] == ["a: graph break in 1 more place", "b: graph break in 1 more place"]


def test_a_finding_of_a_whole_sweep_names_only_some_rows():
    [line] = breaks_listed(*(breaking(f"r{number}", 1) for number in range(30)))
    assert line.endswith("r7 and 22 more: graph break at m.py:1: item")


def test_only_files_that_exist_are_pointed_to(tmp_path):
    run = run_of(row("a", 1, status="failed", reason="broke", log="jobs/a.log"), folder=tmp_path)
    assert str(tmp_path) not in terminal.render(run)
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/a.log").touch()
    assert f"broke. Log: {tmp_path}/jobs/a.log\nReport, results" in terminal.render(run)


def test_interval_that_says_nothing_is_not_spelt_out():
    assert time_text(replace(timing(5), ci95_ms=(1e-9, 1e9))) == "5.000 ±>1000%"
    assert speedup_text(0.04, (1e-9, 1e9)) == "0.04x ±>10"
