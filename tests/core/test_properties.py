"""Seeded property-based tests of the configuration, the statistics and the stored result."""

import json
import tomllib
from contextlib import suppress
from dataclasses import fields, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench_backends import BenchError, ConfigError, Diagnosis, Incident, Run, load_results
from bench_backends.core.config.settings import RunSettings, Variant, parse_config
from bench_backends.core.planning.planner import Planner
from bench_backends.core.registry import Registry
from bench_backends.core.results import stats
from bench_backends.core.results.comparison import Comparison, compare_generations, compare_rows
from bench_backends.core.results.ranking import rank
from bench_backends.core.results.store import as_json, save_run
from bench_backends.reports import html, markdown, spreadsheet, terminal
from bench_backends.toolkit.results import repeat_config
from bench_backends.workloads.options import FluxOptions
from support import ROOT, pipeline_row, row, run_of, sampled, timing

seeded = settings(derandomize=True, deadline=None, database=None)

REGISTRY = Registry()
scalars = st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(-1e9, 1e9) | st.text()
values = st.recursive(
    scalars,
    lambda v: st.lists(v, max_size=3) | st.dictionaries(st.text(), v, max_size=3),
    max_leaves=5,
)
times = st.floats(1e-3, 1e6)
samples = st.lists(st.floats(1, 1e3), min_size=2, max_size=60)


def table_of(kind, of=values):
    return st.dictionaries(st.sampled_from([field.name for field in fields(kind)]), of, max_size=2)


@settings(seeded, max_examples=400)
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "run": table_of(RunSettings),
            "workload": table_of(FluxOptions),
            "sweep": table_of(FluxOptions, st.lists(values, max_size=2)) | values,
            "backends": st.fixed_dictionaries({"aoti": table_of(Variant) | values}),
        },
    )
)
def test_any_tables_are_accepted_or_refused_by_a_message(tables):
    refusal = "accepted"
    try:
        Planner(parse_config({"run": {"workload": "flux-tiny"}}, tables), REGISTRY, lambda _: None)
    except ConfigError as error:
        refusal = str(error)
    assert refusal


@seeded
@given(st.text(), values.filter(bool))
def test_the_stored_file_gives_back_the_configuration(key, value):
    config = {"workload": {"call": {key: value}}}
    text = repeat_config(Run(results=[], config=config))
    assert (tomllib.loads(text), text.replace("\n", "").isprintable()) == (config, True)


@seeded
@given(samples, st.floats(0.01, 100), st.randoms())
def test_median_lies_in_its_interval_whatever_the_order_and_unit(drawn, unit, rng):
    estimate = stats.median_estimate(drawn)
    assert 0 < estimate.low <= estimate.value <= estimate.high
    rescaled = stats.median_estimate([unit * each for each in rng.sample(drawn, len(drawn))])
    assert tuple(rescaled) == pytest.approx([unit * each for each in estimate], rel=1e-6)


@seeded
@given(samples, samples)
def test_swapping_two_sides_inverts_their_ratio(first, second):
    a, b = stats.median_estimate(first), stats.median_estimate(second)
    assert stats.differ(a, b) == stats.differ(b, a)
    assert not stats.differ(a, a)
    for there, back in (
        (stats.ratio(a, b), stats.ratio(b, a)),
        (stats.ratio_of_means(first, second), stats.ratio_of_means(second, first)),
    ):
        assert (there.value * back.value, there.low * back.high) == pytest.approx((1, 1))


close_times = st.builds(timing, st.floats(900, 1000), st.sampled_from([0.001, 0.02, 0.04, 0.3]))
rough_times = st.lists(st.floats(100, 9000), min_size=2, max_size=3).map(lambda ms: sampled(*ms))
target_times = st.dictionaries(st.sampled_from("xy"), st.floats(10, 40))


@seeded
@given(
    st.lists(
        st.tuples(close_times | rough_times, target_times),
        min_size=2,
        max_size=6,
        unique_by=lambda each: each[0].median_ms,
    ),
    st.randoms(),
)
def test_ranking_ignores_order_and_no_generation_clearly_beats_its_fastest(drawn, rng):
    some = {
        f"r{n}": pipeline_row(f"r{n}", time, inside=inside)
        for n, (time, inside) in enumerate(drawn)
    }
    ranking = rank(list(some.values()))
    assert rank(rng.sample(list(some.values()), len(some))) == ranking
    best = some[ranking.fastest]
    assert Comparison.FASTER not in {compare_generations(other, best) for other in some.values()}
    assert {compare_rows(some[name], best) for name in ranking.ties} <= {Comparison.TIED}


incidents = st.lists(
    st.builds(Incident, reason=st.text(), source=st.none() | st.text()), max_size=2
)
rows = st.builds(
    row,
    st.text(min_size=1),
    times,
    eager_ms=times,
    lossy=st.booleans(),
    status=st.sampled_from(["ok", "inaccurate"]),
    reason=st.none() | st.text(),
    case=st.dictionaries(st.just("batch"), values),
    params=st.dictionaries(st.text(), values, max_size=2),
    diagnosis=st.builds(Diagnosis, graph_breaks=incidents),
)


@seeded
@given(st.lists(rows, min_size=1, max_size=4))
def test_a_run_comes_back_as_it_was_and_no_report_steers_a_terminal(tmp_path_factory, some):
    run, folder = run_of(*some), tmp_path_factory.mktemp("run")
    save_run(run, folder)
    assert load_results(folder) == run
    for report in (html, markdown, spreadsheet, terminal):
        assert not set(report.render(run)) & set("\x1b\x00\r\x9b")


def leaves(node):
    for key in node if isinstance(node, dict) else range(min(2, len(node))):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from leaves(node[key])


@settings(seeded, max_examples=300)
@given(st.integers(0, 10**6), st.sampled_from([None, "text", -1, 0, [], {}, [1], True]))
def test_a_damaged_result_is_reported_or_refused(tmp_path_factory, place, value):
    stored = load_results(ROOT / "tests/fixtures/schema-1.json")
    data = json.loads(as_json(replace(stored, results=stored.results[:2])))
    node, key = (everywhere := list(leaves(data)))[place % len(everywhere)]
    node[key] = value
    file = tmp_path_factory.mktemp("run") / "results.json"
    file.write_text(json.dumps(data))
    with suppress(BenchError):
        for name in REGISTRY.reports:
            assert REGISTRY.render(name, load_results(file))
