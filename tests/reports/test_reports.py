import csv
from dataclasses import replace
from io import StringIO

import pytest
from rich.console import Console

from bench_backends import Diagnosis
from bench_backends.core.results.figures import Incident, TargetFigures
from bench_backends.core.results.speedups import break_even
from bench_backends.reports import html, markdown, spreadsheet, terminal
from bench_backends.reports.content import speedup_text, time_text
from support import pipeline_row, row, run_of, sampled, timing


def shown(run, width, verbose=True):
    text = StringIO()
    terminal.show(run, Console(file=text, width=width), verbose)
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
    text = shown(run_of(row("inductor-max-autotune", 136.04, **FULL)), width)
    for figure in (
        "136.0 ±0.1%",
        "0.74x ±0.01",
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
    text = shown(run_of(row("inductor-max-autotune", 136.04, **FULL)), 80)
    tables = text.partition("The fastest")[0].splitlines()[1:]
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


@pytest.mark.parametrize("verbose", [False, True])
def test_a_name_wider_than_the_terminal_is_folded_between_its_stages(verbose):
    name = "fast-pipeline+torchao-int8-linear+attention:_native_flash+cache:first-block+"
    name += "inductor-regional"
    rows = [pipeline_row("eager", 1000), pipeline_row(name, 500, swept={"threshold": 0.12})]
    lines = shown(run_of(*rows), 80, verbose).partition("The fastest")[0].splitlines()[1:]
    assert max(map(len, lines)) <= 80
    first = lines.index(name.removesuffix("inductor-regional"))
    assert lines[first + 1] == " " + rows[1].label.rpartition("+")[2]


def test_a_part_left_eager_is_not_among_the_warnings_that_the_terminal_leaves_out():
    noisy, partly = pipeline_row("eager", 1000, warnings=[*"abcdefg"]), pipeline_row("aoti", 500)
    partly.targets["vae.decode"] = TargetFigures(left_eager="no kernel: Resize")
    partly.warnings.append("vae.decode is left eager: no kernel: Resize")
    assert "vae.decode is left eager" in shown(run_of(noisy, partly), 80, verbose=False)


def test_a_run_ends_with_one_table_the_verdict_and_one_line():
    memory = {"peak_memory_bytes": 34 * 2**30, "needs_example": False}
    rows = [
        pipeline_row("eager", 1000, **memory),
        pipeline_row("inductor-regional", 995, warnings=[*"abcdefg"], **memory),
        pipeline_row("fused", 625, 60, **memory),
        pipeline_row("fp8-linear+fp8-attention+inductor", 500, 45, lossy=True, **memory),
        replace(row("aoti", 1, status="unavailable", reason="no"), step=None, speedup=None),
    ]
    notes, _, table, verdict, line = shown(run_of(*rows), 80, verbose=False).split("\n\n")
    assert notes.splitlines()[0] == "aoti (unavailable): no."
    assert notes.splitlines()[6:] == ["--verbose and the page show 2 warnings more."]
    assert [each.split() for each in table.splitlines()[3:]] == [
        ["eager", "1.00", "1.00x", "100", "-", "34.0", "ok"],
        ["inductor-regional", "0.995", "1.01x", "tie", "100", "10.0", "34.0", "ok"],
        ["fused", "0.625", "1.60x", "60.0", "10.0", "34.0", "ok"],
        ["fp8-linear+fp8-attention+inductor"],
        ["0.500", "2.00x", "45.0", "10.0", "34.0", "lossy", "0.01"],
        ["aoti", "-", "-", "-", "10.0", "-", "unavailable"],
    ]
    assert max(map(len, f"{table}\n{verdict}".splitlines())) <= 80
    assert verdict.startswith("The fastest lossless backend is fused")
    assert line == "import bench_backends as bb; bb.optimize(pipe, 'fused')\n"


@pytest.mark.parametrize("form", [markdown.render, html.render, lambda run: shown(run, 200, False)])
def test_a_speed_up_over_another_eager_names_that_time(form):
    eager, steady = pipeline_row("eager", 1000), pipeline_row("steady", 800, eager=1010)
    drifted = pipeline_row("drifted", 500, eager=500)
    assert "that row: 0.500 s for drifted." in form(run_of(eager, steady, drifted))
    assert "that row" not in form(run_of(eager, steady))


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
    assert f"broke. Log: {tmp_path}/jobs/a.log\nAll figures" in terminal.render(run)


def test_interval_that_says_nothing_is_not_spelt_out():
    assert time_text(replace(timing(5), ci95_ms=(1e-9, 1e9))) == "5.000 (0 to ∞)"
    assert speedup_text(0.04, (1e-9, 1e9)) == "0.040x (0 to ∞)"


def markdown_tables(*rows):
    """Each as a list of lines by their titles."""
    blocks = [b for b in markdown.render(run_of(*rows)).split("\n\n") if b.startswith("|")]
    tables = ([line[2:-2].split(" | ") for line in block.splitlines()] for block in blocks)
    return [[dict(zip(t[0], line, strict=True)) for line in t[2:]] for t in tables]


@pytest.mark.parametrize(
    ("samples_ms", "cell", "pays_off"),
    [
        ((300, 420), "0.029x (0.000684 to 1.24) slower", "never"),
        ((11, 14), "0.84x (0.0268 to 26.3) too noisy", "unclear"),
    ],
)
def test_a_wide_interval_is_a_range_and_no_tie(samples_ms, cell, pays_off):
    [[line]] = markdown_tables(pipeline_row("a", sampled(*samples_ms), eager=sampled(8, 13)))
    assert (line["speed-up"], line["pays off after"]) == (cell, pays_off)


def test_a_small_speed_up_keeps_its_digits():
    assert speedup_text(0.0286, (0.0281, 0.0291)) == "0.029x ±0.001"


def with_targets():
    first = pipeline_row("a", 800, 50, inside={"unet": 200, "vae.decode": 150}, pipeline_flops=3e14)
    vars(first.targets["vae.decode"]).update(calls_per_generation=1, left_eager="it recompiles")
    first.targets["unet.block"] = TargetFigures(calls_per_generation=8)
    first.params = {"frames": 81}
    return first, pipeline_row("b", 900, inside={"unet": 300, "<b>|\x1b": 70})


def test_the_generation_comes_first_and_then_where_its_time_goes():
    figures, parts = markdown_tables(*with_targets())
    assert list(figures[0].items())[2:6] == [
        ("generation s", "0.8000 ±0.1%"),
        ("speed-up", "1.25x ±0.01"),
        ("step ms", "50.00 ±0.1%"),
        ("step speed-up", "2.00x ±0.01"),
    ]
    assert list(parts[0]) == [
        "backend",
        "unet",
        "vae.decode",
        r"\<b\>\|\\x1b",
        "outside all targets",
    ]
    assert [list(line.values()) for line in parts] == [
        ["a", "200.0 (4 calls)", "150.0 (1 call, left eager)", "-", "450.0"],
        ["b", "300.0 (4 calls)", "-", "70.00 (4 calls)", "530.0"],
    ]
    text = shown(run_of(*with_targets()), 80)
    assert text.startswith("toy: 81 frames, 300 TFLOP a generation.")
    assert ("150.0 (1 call, left eager)" in text, "\x1b" in text) == (True, False)


def test_csv_has_the_figures_of_a_generation():
    first, second = csv.DictReader(StringIO(spreadsheet.render(run_of(*with_targets()))))
    expected = {
        "pipeline_speedup": 1.25,
        "pipeline_speedup_low": 1.25 * (1 - 0.001414),
        "pipeline_flops": 3e14,
        "outside_targets_ms": 450,
        "targets.vae.decode.in_generation_ms": 150,
        "targets.vae.decode.calls_per_generation": 1,
    }
    assert {key: float(first[key]) for key in expected} == pytest.approx(expected, rel=1e-5)
    assert second["targets.vae.decode.in_generation_ms"] == ""
