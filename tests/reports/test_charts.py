"""What a sweep's scaling plots show, and what they say they leave out."""

from bench_backends.reports.html.charts import latency, scaling
from support import pipeline_row, row


def test_line_has_a_gap_at_a_cell_without_a_correct_result():
    statuses = {1: "ok", 2: "inaccurate", 3: "ok", 4: "ok"}
    rows = [row("a", 10 * n, case={"batch": n}, status=statuses[n]) for n in statuses]
    [plot] = scaling(rows)
    [series] = plot.series
    assert series.markers == [(25, 75), (75, 25), (100, 0)]
    assert series.segments == [((75, 25), (100, 0))]


def test_whole_numbers_get_whole_ticks_and_a_lossy_backend_its_label():
    [plot] = scaling([row("fp8", 10, case={"batch": n}, lossy=True) for n in (1, 2)])
    assert plot.x_ticks == [(0, "0"), (50, "1"), (100, "2")]
    assert [series.label for series in plot.series] == ["fp8 (lossy)"]
    [plot] = scaling([row("a", 10, case={"guidance": n}) for n in (0.5, 2)])
    assert [text for _, text in plot.x_ticks] == ["0", "0.5", "1", "1.5", "2"]


def test_plots_that_are_left_out_are_counted():
    rows = [row("a", 10, case={"batch": n, "seed": seed}) for n in (1, 2) for seed in range(20)]
    notes = [plot.note for plot in scaling(rows)]
    assert notes[:6] == [f"toy [seed={seed}]. 6 of 20 such plots are drawn" for seed in range(6)]
    assert notes[6:] == ["toy [batch=1]", "toy [batch=2]"]


def test_a_pipeline_is_drawn_by_its_generation():
    rows = [pipeline_row("a", 1000 * n, step_ms=100 / n, case={"batch": n}) for n in (4, 2)]
    [plot] = scaling(rows)
    assert (plot.title, plot.y_title) == ("Generation time over batch", "s a generation")
    assert (plot.series[0].markers, plot.y_ticks[-1]) == ([(50, 50), (100, 0)], (0, "4"))
    texts = [bar.text for bar in latency(rows).bars]
    assert texts == ["2.000 s ±0.1%, 0.50x ±0.01", "4.000 s ±0.1%, 0.25x ±0.01"]
