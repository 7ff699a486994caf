from bench_backends.testing import (
    check_backend,
    check_changes,
    check_plugin,
    check_restore,
    check_threads,
    check_workload,
)


def test_plugin_loads():
    check_plugin("bench-backends-example")


def test_backend_conforms():
    row = check_backend("export", workload="blur")
    assert row.targets["network"].notes["nodes"] > 3


def test_stage_conforms():
    row = check_backend("rounded+dynamo:eager", workload="flux-tiny", targets=["transformer"])
    assert row.lossy
    assert row.error > row.baseline.error


def test_changes_to_a_model_are_followed_or_refused():
    assert check_changes("rounded+export")["a hook"] == "refused"


def test_restore_and_threads():
    assert (check_restore("export"), check_restore("rounded")) == ("restored", "refused")
    check_threads("rounded+export")


def test_workload_conforms():
    row = check_workload("blur", workload_options={"steps": 2})
    assert row.targets["network"].calls_per_generation == 2
