import csv
import io
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench_backends import ConfigError
from bench_backends.core.config.prompts import read_prompts

PROMPTS = ["a cat, asleep", '"OPEN" on a sign', "灯塔; oil"]
QUOTED = ['"a cat, asleep"', '"""OPEN"" on a sign"', "灯塔; oil"]
OBJECTS = [{"id": 1, "Prompt": prompt, "text": "a note"} for prompt in PROMPTS]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def read(ending, text, encoding="utf-8"):
        (file := folder / f"prompts.{ending}").write_bytes(text.encode(encoding))
        return read_prompts(file)

    return read


@pytest.mark.parametrize(
    ("ending", "lines"),
    [
        ("txt", ["", *PROMPTS, " "]),
        ("txt", ["Prompt", *PROMPTS]),
        ("txt", ["id\tprompt", *(f"1\t{each}" for each in QUOTED)]),
        ("ndjson", [*map(json.dumps, OBJECTS)]),
        ("json", [json.dumps(PROMPTS)]),
        ("JSON", [json.dumps(OBJECTS, indent=1)]),
        ("json", [json.dumps({"version": 1, "prompts": PROMPTS})]),
        ("jsonl", [*map(json.dumps, OBJECTS), ""]),
        ("jsonl", [json.dumps({"caption": prompt}) for prompt in PROMPTS]),
        ("jsonl", map(json.dumps, PROMPTS)),
        ("tsv", ["Prompt\tCategory\tChallenge\tNote", *(f"{p}\tArts\tBasic\t" for p in PROMPTS)]),
        ("tsv", PROMPTS),
        ("csv", [",Prompts", ",", *(f"1,{each}" for each in QUOTED)]),
        ("csv", ["sep=;", "id;text", "1;a cat, asleep", f"2;{QUOTED[1]}", '3;"灯塔; oil"']),
        ("csv", ["caption", *PROMPTS]),
        ("csv", ["prompt", *QUOTED]),
        ("csv", QUOTED),
    ],
)
def test_forms_in_which_people_keep_prompts(read, ending, lines):
    text = "\n".join(lines)
    for encoding, end in (("utf-8", "\n"), ("utf-8-sig", "\r"), ("utf-16", "\r\n")):
        assert read(ending, text.replace("\n", end), encoding) == PROMPTS


@pytest.mark.parametrize(
    ("ending", "text", "words"),
    [
        ("csv", "id,description\n1,a cat", "seems to have columns, split by ','"),
        ("csv", "1;a cat\n2;a dog", "split by ';'"),
        ("csv", "description\na cat\na dog", "'description' may be a header or a prompt"),
        ("csv", "Prompt Text\na cat\na dog", "'Prompt Text' may be a header or a prompt"),
        ("csv", "Our set\n\nid,prompt\n1,a cat", "line 3 looks like a header"),
        ("csv", "text,caption\na,b", "call only one of them prompt"),
        ("csv", "id,prompt\n1,a cat, asleep", "line 2 has more cells than the header"),
        ("csv", "id,prompt\n1", "line 2 ends before the column prompt"),
        ("csv", 'id,prompt\n1,"a cat\n2,a dog', "check its quotes"),
        ("csv", "prompt", "and has 0"),
        ("json", '{"a": ["a cat"]}', "has no prompt, text or caption"),
        ("json", '["a cat", null]', "item 2 has null"),
        ("json", '"a"\n"b"', "line 2 is not valid JSON.*jsonl"),
        pytest.param("json", "[" * 10**5, "nests too deeply", id="deep"),
        ("jsonl", '"a"\n\n{"prompt": 3}', "line 3 has 3"),
        ("jsonl", r'"\ud83d"', "half of an escaped character"),
        ("txt", "a cat\0", "not a text file"),
        pytest.param("txt", "a\n" * 2001, "1 to 2000 prompts, and has 2001", id="many"),
        pytest.param("txt", "a" * 2**21, "limit of 1 MiB", id="large"),
    ],
)
def test_what_is_ambiguous_or_broken_is_refused(read, ending, text, words):
    with pytest.raises(ConfigError, match=rf"prompts\.{ending}.*{words}"):
        read(ending, text)


@seeded
@given(
    st.lists(st.text("a é,;\t\n\"'").map(str.strip).filter(bool), min_size=1),
    st.sampled_from([("csv", ","), ("csv", ";"), ("tsv", "\t")]),
    st.sampled_from([["prompt"], ["id", "Prompt"], ["caption", "id"]]),
)
def test_what_a_spreadsheet_writes_is_read_back(read, prompts, form, header):
    (ending, delimiter), text = form, io.StringIO()
    rows = [["7" if name == "id" else prompt for name in header] for prompt in prompts]
    csv.writer(text, delimiter=delimiter).writerows([header, *rows])
    assert read(ending, text.getvalue()) == prompts


@seeded
@given(
    st.lists(st.sampled_from([*'a1 ,;\t\n\r"[]{}:\0', "prompt", '"text"', "sep="])).map("".join),
    st.sampled_from(["txt", "json", "jsonl", "csv", "tsv"]),
)
def test_any_text_gives_prompts_or_a_clear_error(read, text, ending):
    with suppress(ConfigError):
        assert all(prompt and prompt == prompt.strip() for prompt in read(ending, text))
