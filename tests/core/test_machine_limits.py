import os
from pathlib import Path

import pytest
import torch

import bench_backends as bb
from bench_backends.core.machine_limits import limit_behind
from support import PLANTED


@pytest.mark.parametrize(
    ("error", "limit"),
    [
        (torch.OutOfMemoryError(), "memory"),
        (
            RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"),
            "memory",
        ),
        (RuntimeError("C++ compile error\n\ng++: Killed signal terminated program"), "memory"),
        (RuntimeError("C++ compile error\n\nfatal error: No space left on device"), "disk"),
        (RuntimeError("can't start new thread"), "processes"),
        (RuntimeError("out of resource: shared memory, Required: 294912"), None),
        (FileNotFoundError(2, "No such file or directory"), None),
    ],
)
def test_limit_is_found_behind_a_compilers_own_error(error, limit):
    wrapper = RuntimeError("the backend failed")
    wrapper.__context__ = error
    assert limit_behind(wrapper) == limit


def test_torchs_own_allocator_is_understood():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**50, dtype=torch.uint8)
    assert limit_behind(caught.value) == "memory"


@pytest.mark.slow
def test_resumed_tune_tries_again_what_ran_out_of_memory(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PLANTED)
    monkeypatch.setenv("PYTHONPATH", str(PLANTED), prepend=os.pathsep)
    settings = {"backends": ["outofmemory", "raises"], "device": "cpu", "samples": 2}

    def logs():
        run = bb.tune("toy", out=tmp_path / "out", resume=True, generations=2, **settings)
        return {row.backend: Path(row.log).parent.name for row in run}

    first, second = logs(), logs()
    assert [name for name in first if first[name] != second[name]] == ["outofmemory"]
