"""Stacks, from their text to the rows that are planned."""

import pytest

import bench_backends as bb
from bench_backends.core.config.settings import parse_config
from bench_backends.core.planning import checking
from bench_backends.core.planning.backends import Definitions
from bench_backends.core.planning.planner import Planner
from bench_backends.core.planning.stacks import Stack
from bench_backends.core.protocol import ProbeReport
from bench_backends.core.registry import Registry
from support import PLANTED, says

BOTH = "int8-linear+inductor-regional"


@pytest.fixture(autouse=True)
def _planted(monkeypatch):
    monkeypatch.syspath_prepend(PLANTED)


def backends(typed, run=None, **tables):
    config = parse_config({"backends": tables, "run": run or {}})
    return Definitions(config, Registry()).resolve(typed).rows


@pytest.mark.parametrize(
    "typed", [BOTH, "Inductor-Regional + INT8-linear", "eager+inductor-regional+int8-linear"]
)
def test_order_and_spelling_do_not_matter(typed):
    [row] = backends(typed)
    assert (row.name, row.stack.name) == (BOTH, BOTH)
    assert list(row.stack.factory_refs) == ["weights", "compiler"]


def test_a_spec_without_a_kind_is_a_compiler_and_comes_last():
    [row] = backends("honest+idle-cache+attention:native+fp8-linear")
    assert row.name == "fp8-linear+attention:native+idle-cache+honest"


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("inductor+aoti", "aoti and inductor cannot be stacked: both are of the kind compiler"),
        ("int8-linear+fp8-linear+inductor", "both are of the kind weights"),
        (
            "int8-linear+fused-fp8",
            "fused-fp8 and int8-linear cannot be stacked: fused-fp8 declares",
        ),
        ("int8-linaer+inductor", "unknown backend 'int8-linaer'. Did you mean 'int8-linear'"),
        ("inductor+", "unknown backend ''"),
    ],
)
def test_impossible_stack_is_refused_before_anything_runs(typed, message, tmp_path):
    with pytest.raises(bb.ConfigError, match=message):
        bb.compare([typed], "toy", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_lossy_if_any_stage_is():
    tolerances = {
        "attention:native+inductor": None,
        BOTH: 0.1,
        "int8-linear+noisy-cache": pytest.approx(0.05**0.5),
    }
    assert {text: backends(text)[0].stack.tolerance for text in tolerances} == tolerances


def test_each_stage_takes_its_own_table_and_the_stack_overrides_them():
    tables = {
        "int8-linear": {"options": {"skip": ["to_q"]}, "env": {"A": "1"}},
        "tuned": {"use": "inductor", "options": {"mode": "max-autotune", "fullgraph": True}},
        "mine": {"use": "tuned+int8-linear", "options": {"mode": "reduce-overhead"}},
    }
    [plain], [mine] = (backends(name, **tables) for name in ("tuned+int8-linear", "mine"))
    assert (plain.name, plain.stack.name) == ("int8-linear+tuned", "int8-linear+inductor")
    assert plain.stack.arguments == {"skip": ["to_q"], "mode": "max-autotune", "fullgraph": True}
    assert mine.stack.arguments == plain.stack.arguments | {"mode": "reduce-overhead"}
    assert mine.env == {"A": "1"}


def test_sweeps_of_the_stages_and_of_the_stack_multiply():
    tables = {
        "int8-linear": {"sweep": {"skip": [[], ["to_q"]]}},
        "inductor+int8-linear": {"sweep": {"fullgraph": [False, True]}},
    }
    rows = backends("int8-linear+inductor", **tables)
    assert [row.stack.arguments for row in rows] == [
        {},
        {"fullgraph": True},
        {"skip": ["to_q"]},
        {"skip": ["to_q"], "fullgraph": True},
    ]
    assert rows[3].swept == {"int8_linear.skip": ["to_q"], "fullgraph": True}


def test_an_option_that_two_stages_have_goes_into_one_stages_table():
    stack = Stack.named("attention:native+dynamo:eager", Registry())
    with pytest.raises(bb.ConfigError, match="the name dynamo:eager stands for 'eager'"):
        stack.with_options({"name": "native"}, "options")
    stack = stack.with_options({"attention:native": {"name": "native"}}, "options")
    assert stack.with_options(stack.options, "options") == stack
    with pytest.raises(bb.ConfigError, match="Did you mean 'fullgraph'"):
        stack.with_options({"fullgraf": True}, "options")


def test_a_stack_has_one_choice_of_targets():
    tables = {"inductor": {"options": {"targets": ["unet"]}}}
    [row] = backends("int8-linear+inductor", **tables)
    assert [stage.options["targets"] for stage in row.stack.stages] == [["unet"]] * 2
    tables["int8-linear"] = {"options": {"targets": "all"}}
    with pytest.raises(bb.ConfigError, match="the stages have different targets"):
        backends("int8-linear+inductor", **tables)


def test_a_variants_name_may_hold_a_plus_sign_but_never_pass_for_a_stack():
    [row] = backends("inductor+graphs", **{"inductor+graphs": {"use": "inductor"}})
    assert (row.name, row.stack.name) == ("inductor+graphs", "inductor")
    with pytest.raises(bb.ConfigError, match="would show inductor's work under the name"):
        backends(BOTH, **{BOTH: {"use": "inductor"}})
    with pytest.raises(bb.ConfigError, match="loop is a stage of itself"):
        backends("loop", loop={"use": "loop+inductor"})


def planner(listed, said=None, **tables):
    config = parse_config({"run": {"workload": "flux-tiny", "backends": listed}} | tables)
    return Planner(config, Registry(), ([] if said is None else said).append)


@pytest.mark.parametrize("again", ["inductor-regional+INT8-linear", f"eager+{BOTH}"])
def test_two_spellings_of_one_stack_are_refused(again):
    with pytest.raises(bb.ConfigError, match="inductor-regional' is listed twice") as refusal:
        planner([BOTH, again])
    assert refusal.value.key == ("run", "backends")


def test_limit_counts_the_cells_that_a_stack_takes_from_its_pieces():
    values = [[str(n)] for n in range(100)]
    tables = {
        "int8-linear": {"sweep": {"skip": values}},
        "aoti": {"sweep": {"config": {"a": values}}},
    }
    with pytest.raises(bb.ConfigError, match="20,002 cells"):
        planner("int8-linear+aoti", backends=tables, sweep={"batch": [1, 2]})


def test_only_a_sweep_that_no_stack_takes_is_said_to_be_left_out(monkeypatch):
    monkeypatch.setattr(checking, "probe", lambda *_, **__: ProbeReport())
    tables = {
        "int8-linear": {"sweep": {"skip": [[], ["to_q"]]}},
        "aoti": {"sweep": {"regional": [True]}},
        "inner": {"use": "INT8-linear + inductor"},
    }
    said = []
    assert len(planner("inner+attention:native", said, backends=tables).plan(None).cells) == 3
    [notice] = said
    assert says(notice.message, "sweep", "aoti", "left out", "not among the backends")


def test_a_stacks_own_value_replaces_the_sweep_of_a_piece():
    tables = {
        "inductor": {"sweep": {"fullgraph": [False, True], "config": {"a": [1, 2]}}},
        "mine": {"use": "int8-linear+inductor", "options": {"fullgraph": True, "config": {"b": 3}}},
    }
    assert [row.stack.arguments for row in backends("mine", **tables)] == [
        {"fullgraph": True, "config": {"a": a, "b": 3}} for a in (1, 2)
    ]


def test_error_in_a_stack_carries_the_key_where_the_value_was_written():
    with pytest.raises(bb.ConfigError) as refusal:
        backends("Mine", Mine={"use": BOTH, "options": {"int8-linear": {"skip": 3}}})
    assert refusal.value.key == ("backends", "Mine", "options", "int8_linear", "skip")


@pytest.mark.parametrize("name", ["int8-linear+inductor", "dynamo:eager"])
def test_table_whose_name_needs_quotes(name, tmp_path):
    (file := tmp_path / "bench.toml").write_text(f"[backends.int8-linear]\n[backends.{name}]\n")
    with pytest.raises(bb.ConfigError, match=r"line 2.*quote a name with \+ or :"):
        bb.compare(config=file, dry_run=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "backend", "key", "line"),
    [("toy", "int8-linear+dynamo:eagr", "backends", 3), ("./m.py:biuld", "eager", "workload", 2)],
)
def test_a_name_that_its_plugin_refuses_gets_its_line(workload, backend, key, line, tmp_path):
    (tmp_path / "m.py").write_text("def build(): pass")
    text = f'[run]\nworkload = "{workload}"\nbackends = ["{backend}"]\n[workload]\nseed = 1'
    (file := tmp_path / "bench.toml").write_text(text)
    with pytest.raises(bb.ConfigError, match=f"line {line}: .*Did you mean") as refusal:
        bb.compare(config=file, device="cpu", dry_run=True)
    assert refusal.value.key == ("run", key)
