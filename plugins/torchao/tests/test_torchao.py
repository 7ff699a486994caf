import pytest
import torch

from bench_backends.testing import check_backend, check_plugin, check_restore, check_threads

SMALL = {"targets": ["transformer"], "workload_options": {"depth": 1, "text_encoders": False}}
LAYERS = 12 + 2 * 5  # in one double and two single blocks


def assert_quantised(row):
    assert row.lossy
    assert row.targets["transformer"].notes["quantised_layers"] == LAYERS
    assert row.error > row.baseline.error


def test_plugin_loads():
    check_plugin("bench-backends-torchao")


def test_int8():
    row = check_backend("torchao-int8", "flux-tiny", device="cpu", **SMALL)
    assert_quantised(row)
    assert row.error > 1e-4


def test_restore_is_refused_and_threads_are_served():
    assert check_restore("torchao-int8-linear") == "refused"
    check_threads("torchao-int8-linear")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_fp8():
    assert_quantised(check_backend("torchao-fp8", "flux-tiny", device="cuda", **SMALL))
