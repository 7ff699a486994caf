"""Input beyond a limit is refused by naming the limit."""

import tomllib

import pytest

from bench_backends import ConfigError, compare
from bench_backends.core.config.sources import read_assignment, read_file

LONG_KEY = ".".join("a" * 40_000)


@pytest.mark.parametrize(
    "text",
    [f"{LONG_KEY} = 1", f"[{LONG_KEY}]", f"x = {{ {LONG_KEY} = 1 }}", "'a' . " * 99 + '"b" = 1'],
    ids=["key", "table", "inline", "quoted"],
)
def test_long_dotted_key_never_reaches_the_parser(tmp_path, monkeypatch, text):
    monkeypatch.setattr(tomllib, "loads", lambda _: pytest.fail("it was parsed"))
    (tmp_path / "b.toml").write_text(f"a = '''it's'''  # \"\n{text}")
    with pytest.raises(ConfigError, match=r"b\.toml: .* limit is 32 levels"):
        read_file(tmp_path / "b.toml")
    with pytest.raises(ConfigError, match=r"--set: .* limit is 32 levels"):
        read_assignment(f"{LONG_KEY}=1")


@pytest.mark.parametrize("quote", ['"', "'", '"""\n', "'''\n"])
def test_dots_in_text_and_comments_are_no_key(tmp_path, quote):
    prompt = "Go. " * 99
    text = f"# {prompt}\nworkload.prompt = {quote}{prompt}{quote}"
    (tmp_path / "b.toml").write_text(text)
    assert read_file(tmp_path / "b.toml") == {"workload": {"prompt": prompt}}


@pytest.mark.parametrize(
    ("value", "limit"),
    [
        ("[" * 40 + "]" * 40, "32 levels"),
        ("[" * 5000 + "]" * 5000, "32 levels"),
        ("9" * 5000, "128 bits"),
        ("0x" + "f" * 5000, "128 bits"),
        ("{" + ",".join(f"k{n} = 1" for n in range(2001)) + "}", "2,000"),
    ],
    ids=lambda text: text[:9],
)
def test_value_beyond_a_limit(value, limit):
    with pytest.raises(ConfigError, match=f"limit (is|of) {limit}"):
        read_assignment(f"workload.call={value}")


def endless():
    table = {}
    table["call"] = table
    return table


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"run": {"repeats": 10**9}}, "repeats is 1,000,000,000, and the limit is 1,000"),
        ({"backends": {"eager": {"repeats": 1001}}}, "the limit is 1,000"),
        ({"run": {"samples": 10**9}}, "the limit is 1,000,000"),
        ({"run": {"generations": 10**9}}, "the limit is 100,000"),
        ({"run": {"warmup_generations": 10**9}}, "the limit is 100,000"),
        ({"run": {"resolutions": ["32x32"] * 101}}, "limit of 100"),
        ({"run": {"repeats": 1000}, "sweep": {"seed": list(range(201))}}, "201,000 workers"),
        ({"sweep": {"seed": [0] * 200_001}}, "limit of 200,000"),
        ({"sweep": {"resolution": ["1x" + "9" * 5000]}}, "expected WIDTHxHEIGHT"),
        ({"run": {"devices": "9" * 5000}}, "run.devices"),
        ({"workload": endless()}, "32 levels"),
    ],
)
def test_run_beyond_a_limit(tables, message):
    with pytest.raises(ConfigError, match=message):
        compare("eager", "flux-tiny", config=tables, device="cpu", dry_run=True)
