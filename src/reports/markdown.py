"""A run as Markdown, for a README or a pull request."""

import re
from collections.abc import Iterable

from ..core.results import Run
from .content import COST, SPEED, cells, heading, identity_columns, printable, remarks

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$#@!]")


def render(run: Run) -> str:
    content = cells([*identity_columns(run.results), *SPEED, *COST], run.results)
    table = [
        _line(column.title for column in content),
        _line("---:" if column.is_numeric else "---" for column in content),
        *(_line(map(_escaped, values)) for values in zip(*content.values(), strict=True)),
    ]
    paragraphs = [
        _escaped(heading(run)),
        "\n".join(table),
        "\n".join(f"- {_escaped(remark)}" for remark, _ in remarks(run)),
        f"**{_escaped(printable(run.verdict.text))}**" if run.verdict else "",
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _line(values: Iterable[str]) -> str:
    return f"| {' | '.join(values)} |"


def _escaped(text: str) -> str:
    return _MARKUP.sub(lambda found: "\\" + found[0], text)
