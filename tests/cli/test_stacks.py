"""Stacks through a run, the printed deploy lines, `optimize` and an export."""

import os

import pytest
import torch

import bench_backends as bb
from bench_backends.reports.deploy import deploy_lines
from support import PLANTED, bench, command, pipeline_row, run_of, with_plugin

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("stacks")]

SMALL = {"height": 32, "width": 32, "steps": 2, "depth": 1}
THREE = "int8-linear+attention:_native_math+aoti-regional"
WITH_PLUGIN = "int8-linear+export"
CONFIG = f"""
    run = {{ workload = "flux-tiny", device = "cpu", samples = 2, targets = ["transformer"] }}
    workload = {{ {", ".join(f"{k} = {v}" for k, v in SMALL.items())} }}
    backends.int8-linear.options.skip = ["to_k"]
"""


@pytest.fixture(scope="module")
def example_plugin(tmp_path_factory):
    return with_plugin(tmp_path_factory.mktemp("example"), "example")


@pytest.fixture(scope="module")
def finished(tmp_path_factory, example_plugin):
    typed = "aoti-regional+attention:_native_math+int8-linear,export+int8-linear,int8-linear"
    return bench(
        tmp_path_factory.mktemp("stacks"),
        *("--backends", f"{typed},int8-linear+honest"),
        config=CONFIG,
        PYTHONPATH=os.pathsep.join([str(PLANTED), str(example_plugin)]),
    )


@pytest.fixture
def draw(build):
    def with_fresh_pipeline(apply):
        workload = build("flux-tiny", **SMALL, call={"output_type": "latent"})
        apply(workload.pipeline)
        return workload.generate().images

    return with_fresh_pipeline


def test_each_stack_is_one_row(finished):
    assert list(finished.rows) == ["eager", THREE, WITH_PLUGIN, "int8-linear", "int8-linear+honest"]
    for name in (THREE, WITH_PLUGIN, "int8-linear"):
        row = finished.ok(name)
        target = row["targets"]["transformer"]
        assert (row["lossy"], 1e-4 < row["error"] < 0.05, row["use"]) == (True, True, name)
        assert target["notes"]["quantised_layers"] == 19
        assert target["compiled"] == (name != "int8-linear")
        assert not [warning for warning in row["warnings"] if "not compiled" in warning]
    assert finished.ok(THREE)["targets"]["transformer"]["notes"]["attention_layers"] == 3


def test_new_layers_do_not_hide_a_compiler_that_did_nothing(finished):
    assert any("was not compiled" in each for each in finished.ok("int8-linear+honest")["warnings"])


@pytest.mark.parametrize("name", [WITH_PLUGIN, "int8-linear"])
def test_printed_lines_apply_the_stack(finished, name, draw, example_plugin, monkeypatch):
    monkeypatch.syspath_prepend(example_plugin)
    measured = bb.load_results(finished.out)[name]
    fields = {key: getattr(measured, key) for key in ("options", "model", "needs_example", "lossy")}
    run = run_of(pipeline_row("eager", 1000), pipeline_row(name, 500, 50, **fields))  # as if it won
    lines = deploy_lines(run, run.verdict, run.results)
    assert ("skip=['to_k']" in lines, "example=" in lines) == (True, name == WITH_PLUGIN)
    expected = draw(lambda pipe: bb.optimize(pipe, "int8-linear", skip=["to_k"]))
    assert not torch.equal(expected, draw(lambda pipe: None))
    torch.testing.assert_close(draw(lambda pipe: exec(lines, {"pipe": pipe})), expected)


def test_export_brings_every_stage(finished, draw):
    backwards, to = "+".join(reversed(THREE.split("+"))), finished.out.parent / "export"
    assert command("export", finished.out, "--backend", backwards, "--to", to).returncode == 0
    stages = draw(lambda pipe: bb.optimize(pipe, "int8-linear", skip=["to_k"]))
    exported, eager = draw(lambda pipe: bb.optimize(pipe, saved=to)), draw(lambda pipe: None)
    assert (exported - stages).norm() < (exported - eager).norm() / 2
