"""Views of a stored run. None of them imports torch."""

from .. import ReportSpec, hookimpl


@hookimpl
def bench_register_reports() -> list[ReportSpec]:
    return [
        ReportSpec("text", f"{__name__}.terminal:render", description="the terminal's table"),
        ReportSpec("markdown", f"{__name__}.markdown:render", description="a Markdown table"),
    ]
