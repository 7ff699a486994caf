"""Read a file of prompts: text, JSON, JSON Lines, CSV or TSV, by its ending."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from .sources import read_text

MOST_PROMPTS = 2_000  # PartiPrompts has 1,632

# The field's names, singular or plural. `prompt` wins over the others.
_NAMES = (("prompt",), ("text", "caption"))
_TITLE = re.compile(r"(\w+[ _])?(prompt|text|caption|description)s?([ _]\w+)?", re.IGNORECASE)
_NO_DELIMITER = "\0"
_MOST_TITLE_ROWS = 5

Rows = list[tuple[int, list[str]]]
"""The cells of each row, with the number of its line."""


def read_prompts(path: Path) -> list[str]:
    text, parse = read_text(path), _FORMATS.get(path.suffix.lower(), _of_lines)
    if "\0" in text:
        raise ConfigError(f"{path} is not a text file")
    try:
        prompts = [prompt.strip() for prompt in parse(text) if prompt.strip()]
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    if not 0 < len(prompts) <= MOST_PROMPTS:
        raise ConfigError(f"{path} must have 1 to {MOST_PROMPTS} prompts, and has {len(prompts)}")
    return prompts


def _of_lines(text: str) -> Iterator[str]:
    lines = text.split("\n")
    is_a_table = _prompt_names(lines[0].split("\t"))  # Excel saves one with tabs as .txt
    return _of_table(text, "\t") if is_a_table else iter(lines)


def _of_json(text: str) -> Iterator[str]:
    found = _parse_json(text, first_line=1)
    if isinstance(found, dict):  # as in {"prompts": [...]}
        found = found[_prompt_key(list(found), "the object")]
    for number, item in enumerate(found if isinstance(found, list) else [found], 1):
        yield _prompt_in(item, f"item {number}")


def _of_json_lines(text: str) -> Iterator[str]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield _prompt_in(_parse_json(line, number), f"line {number}")


def _parse_json(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        advice = "; a .json file holds one value, and a .jsonl file one on each line"
        raise ConfigError(f"line {line} is not valid JSON ({error.msg}){advice}") from None
    except (ValueError, RecursionError):
        raise ConfigError("its JSON nests too deeply, or has too long a number") from None


def _prompt_in(item: Any, place: str) -> str:
    prompt = item[_prompt_key(list(item), place)] if isinstance(item, dict) else item
    if not isinstance(prompt, str):
        raise ConfigError(f"{place} has {json.dumps(prompt)[:40]} where a prompt's text belongs")
    if any("\ud800" <= character <= "\udfff" for character in prompt):  # no tokenizer takes it
        raise ConfigError(f"{place} has half of an escaped character")
    return prompt


def _prompt_key(names: Sequence[str], place: str) -> str:
    match _prompt_names(names):
        case [name]:
            return name
        case []:
            raise ConfigError(f"{place} has no prompt, text or caption, only {names[:8]}")
        case several:
            raise ConfigError(f"{place} has all of {several}; call only one of them prompt")


def _prompt_names(names: Sequence[str]) -> list[str]:
    ranked = ([n for n in names if n.strip().lower().removesuffix("s") in rank] for rank in _NAMES)
    return next(filter(None, ranked), [])


def _of_table(text: str, delimiters: str) -> Iterator[str]:
    """The delimiter is the one under which the first row names the prompts' column."""
    text = re.sub(r"\Asep=.(?=\n)", "", text)  # a line that is meant for Excel
    tables = {delimiter: _rows(text, delimiter) for delimiter in delimiters}
    for delimiter, rows in tables.items():
        if rows and len(rows[0][1]) > 1 and _prompt_names(rows[0][1]):
            return _of_column(_checked_rows(text, delimiter))
    # With one column, commas belong to the prompts, whether these are quoted or not.
    lines = _rows(text, _NO_DELIMITER)
    if lines and _prompt_names(lines[0][1]):
        return _of_column(_checked_rows(text, _NO_DELIMITER))
    _require_bare_prompts(lines, tables)
    return (cell for _, [cell] in _checked_rows(text, _NO_DELIMITER))


def _of_column(rows: Rows) -> Iterator[str]:
    (_, header), *body = rows
    column = header.index(_prompt_key(header, "the header"))
    for number, cells in body:
        if "".join(cells[len(header) :]).strip():
            raise ConfigError(f"line {number} has more cells than the header; quote its prompt")
        if column >= len(cells):
            raise ConfigError(f"line {number} ends before the column {header[column]}")
        yield cells[column]


def _require_bare_prompts(lines: Rows, tables: dict[str, Rows]) -> None:
    """Otherwise a table's titles and ids would be drawn."""
    advice = "make the first line a header with a column called prompt, or use a .txt file"
    for delimiter, rows in tables.items():
        for number, cells in rows[:_MOST_TITLE_ROWS]:
            if _prompt_names(cells):
                raise ConfigError(f"line {number} looks like a header; {advice}")
        if 2 * sum(len(cells) > 1 for _, cells in rows) > len(rows):
            raise ConfigError(f"it seems to have columns, split by {delimiter!r}; {advice}")
    if len(lines) > 1:
        first, *others = (cell for _, [cell] in lines)
        is_the_only_word = len(first.split()) == 1 < min(len(each.split()) for each in others)
        if is_the_only_word or _TITLE.fullmatch(first.strip()):
            raise ConfigError(f"{first!r} may be a header or a prompt; {advice}")


def _checked_rows(text: str, delimiter: str) -> Rows:
    """An open quote must not swallow the lines after it."""
    try:
        return _rows(text, delimiter, strict=True)
    except ConfigError:
        if delimiter in ",;":
            raise
        # Where no comma splits cells, people write quotes as they are: "OPEN" on a sign.
        return _rows(text, delimiter, quoting=csv.QUOTE_NONE)


def _rows(text: str, delimiter: str, **dialect: Any) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, **dialect)
    try:
        return [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise ConfigError(f"line {reader.line_num}: {error}; check its quotes") from None


_FORMATS: dict[str, Callable[[str], Iterator[str]]] = {
    ".json": _of_json,
    ".jsonl": _of_json_lines,
    ".ndjson": _of_json_lines,
    ".csv": partial(_of_table, delimiters=",;\t"),
    ".tsv": partial(_of_table, delimiters="\t"),
}
