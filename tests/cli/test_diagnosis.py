"""Planted causes of slowness are reported at the right line."""

import gzip
import json

import pytest

from support import PLANTED, bench, planted_line, says

pytestmark = pytest.mark.slow

TROUBLED = ["--workload", f"{PLANTED}/troubled.py:build", "--device", "cpu", "--samples", "3"]


def troubled(folder, trouble, *arguments, **more):
    return bench(
        folder,
        *TROUBLED,
        "--verbose",
        "--set",
        f"workload.arguments.trouble='{trouble}'",
        *arguments,
        **more,
    )


def test_graph_break(tmp_path):
    run = troubled(tmp_path, "break", "--backends", "dynamo:eager,honest", TORCH_LOGS="recompiles")
    diagnosis = run.ok("dynamo:eager")["diagnosis"]
    [found] = diagnosis["graph_breaks"]
    assert found["source"] == planted_line("the graph break")
    assert "print" in found["reason"]
    assert (found["intended"], diagnosis["graphs"], diagnosis["recompiles"]) == (False, 3, [])
    assert f"graph break at {found['source']}" in run.stdout
    assert run.ok("honest")["diagnosis"]["eager_targets"] == ["model"]
    assert run.ok("eager")["diagnosis"]["graphs"] == 0


@pytest.mark.parametrize("trouble", ["recompile", "kinds and recompile"])
def test_recompile_fails_a_strict_run_and_keeps_the_figures(tmp_path, trouble):
    row = troubled(tmp_path, trouble, "--backends", "eachlayer", "--strict").rows["eachlayer"]
    [found] = row["diagnosis"]["recompiles"]
    assert (found["source"], found["count"]) == (planted_line("the recompile"), 1)
    assert "flavour == '0'" in found["reason"]
    assert row["status"] == "failed"
    assert row["reason"].startswith(f"--strict forbids a recompile at {found['source']}")
    assert row["step"]["median_ms"] > 0


def test_graph_for_each_kind_of_block_is_no_recompile(tmp_path):
    run = troubled(tmp_path, "kinds", "--backends", "eachlayer,eachlayeratonce", "--strict")
    for backend in ("eachlayer", "eachlayeratonce"):
        diagnosis = run.ok(backend)["diagnosis"]
        assert (diagnosis["graphs"], diagnosis["recompiles"]) == (2, [])


def test_recompile_limit_fails_the_row_and_says_what_to_do(tmp_path):
    config = 'backends.low = { use = "inductor-regional", options.dynamo.recompile_limit = 0 }'
    row = troubled(tmp_path, "recompile", "--backends", "low", config=config).rows["low"]
    assert (row["status"], "reached Dynamo's recompile limit" in row["reason"]) == ("failed", True)


def test_strict_allows_only_what_was_kept_out_on_purpose(tmp_path):
    config = 'backends.kept = { use = "dynamo:eager", options.keep_eager = ["troubled:helper"] }'
    backends = "dynamo:eager,kept,honest"
    run = troubled(tmp_path, "break", "--backends", backends, "--strict", config=config)
    assert [found["intended"] for found in run.ok("kept")["diagnosis"]["graph_breaks"]] == [True]
    assert "forbids a graph break" in run.rows["dynamo:eager"]["reason"]
    assert "forbids a target that ran eagerly: model" in run.rows["honest"]["reason"]
    assert run.status == 1


def test_skipped_cuda_graphs_and_the_profile(tmp_path):
    arguments = ["--backends", "dynamo:cudagraphs", "--profile", "--set", "run.generations=2"]
    run = troubled(tmp_path, "", *arguments)
    row = run.ok("dynamo:cudagraphs")
    [skip] = row["diagnosis"]["cuda_graph_skips"]
    assert skip["reason"].startswith("cpu device")
    assert skip["source"] == planted_line("the first use of the CPU")
    profile = row["profile"]
    assert sum(profile["groups_ms"].values()) == pytest.approx(profile["step_ms"])
    assert (profile["groups_ms"]["matmul"] > 0, profile["groups_ms"]["attention"]) == (True, 0)
    assert (profile["idle_ms"], profile["syncs"]) == (None, None)
    events = json.loads(gzip.decompress((run.out / profile["trace"]).read_bytes()))["traceEvents"]
    labels = [event["name"] for event in events if event.get("cat") == "user_annotation"]
    assert [labels.count(name) for name in ("generation 1", "generation 2", "model")] == [1, 1, 2]
    assert "matrix" in run.stdout


def test_size_that_is_the_models_own_costs_only_that_size(tmp_path):
    run = troubled(tmp_path, "", "--resolutions", "4x4,6x7", "--backends", "eager")
    assert [resize["status"] for resize in run.ok("eager")["resizes"]] == ["failed", "ok"]
    assert says(run.stdout, "4x4", "shapes", "already had")


def test_what_a_new_shape_costs(tmp_path):
    config = """
        backends.static = { use = "dynamo:eager", options.dynamic = false }
        backends.dynamic = { use = "inductor", options.dynamic = true }
    """
    backends = "static,dynamic,oneshape,wrongelsewhere"
    arguments = [
        "--height",
        "4",
        "--width",
        "5",
        "--resolutions",
        "6x7, 9x3",
        "--backends",
        backends,
    ]
    run = troubled(tmp_path, "", *arguments, config=config)
    assert [(r["width"], r["height"]) for r in run.ok("eager")["resizes"]] == [(6, 7), (9, 3)]
    for backend, recompiled in (("static", True), ("dynamic", False)):
        row = run.ok(backend)
        assert [(r["status"], r["recompiled"]) for r in row["resizes"]] == [("ok", recompiled)] * 2
        assert all(r["error"] < 1e-5 and r["speedup"] > 0 for r in row["resizes"])
        assert row["diagnosis"]["recompiles"] == []
    refusal = run.ok("oneshape")["resizes"][0]
    assert (refusal["status"], refusal["reason"], refusal["step"]) == (
        "refused",
        "not my shape",
        None,
    )
    assert run.rows["wrongelsewhere"]["status"] == "inaccurate"
    assert run.rows["wrongelsewhere"]["reason"].endswith("at 6x7")
    assert "recompile, " in run.stdout
