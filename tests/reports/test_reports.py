from io import StringIO

import pytest
from rich.console import Console

from bench_backends.core.results import Run
from bench_backends.core.verdict import decide
from bench_backends.reports import markdown, terminal
from support import row, timing


def run_of(*rows):
    return Run(results=list(rows), verdict=decide(rows))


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


def test_tables_fit_eighty_columns():
    text = shown(run_of(row("inductor-max-autotune", 136.04, eager_ms=185, **FULL)), 80)
    tables = text.splitlines()[1:-1]
    assert max(map(len, tables)) <= 80


def test_speed_up_within_the_noise_is_called_a_tie():
    assert "1.01x ±0.01 tie" in shown(run_of(row("a", 99)), 200)
    assert "tie" not in shown(run_of(row("a", 90)), 200)


def test_users_text_stays_text():
    run = run_of(row("a|b [bold]<i>", 80, status="failed", reason="x\n# y \x1b[2J"))
    assert "a|b [bold]<i> (failed): x # y \\x1b[2J" in shown(run, 200)
    text = markdown.render(run)
    assert r"| a\|b \[bold\]\<i\> | failed |" in text
    assert "\n#" not in text
