"""Views of a stored run. None of them imports torch."""

from .. import ReportSpec, hookimpl


@hookimpl
def bench_register_reports() -> list[ReportSpec]:
    return [
        ReportSpec("text", f"{__name__}.terminal:render", description="the terminal's table"),
        ReportSpec("verbose", f"{__name__}.terminal:render_verbose", description="all as text"),
        ReportSpec("verdict", f"{__name__}.verdict:render", description="who won, in words"),
        ReportSpec("markdown", f"{__name__}.markdown:render", description="a Markdown table"),
        ReportSpec("html", f"{__name__}.html:render", description="one self-contained page"),
        ReportSpec("svg", f"{__name__}.html:render_chart", description="the chart of times"),
        ReportSpec("csv", f"{__name__}.spreadsheet:render", description="a line for each row"),
        ReportSpec(
            "json", "bench_backends.toolkit.results:as_json", description="the whole result"
        ),
    ]
