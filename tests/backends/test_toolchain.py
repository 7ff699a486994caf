"""What Triton needs is checked before a run on a GPU."""

import sysconfig

import pytest

from bench_backends.backends import toolchain
from bench_backends.core.config.settings import parse_config
from bench_backends.core.planning import availability, checking
from bench_backends.core.planning.planner import Planner
from bench_backends.core.protocol import Gpu, ProbeReport
from bench_backends.core.registry import Registry

BACKENDS = ["eager", "inductor", "aoti", "fused", "fused-fp8", "dynamo:inductor", "nexfort"]


@pytest.fixture
def reasons(monkeypatch):
    monkeypatch.setattr(checking, "probe", lambda *_, **__: ProbeReport())
    monkeypatch.setenv("CUDA_HOME", "/cuda")

    def plan(names, **variants):
        run = {"workload": "flux-tiny", "backends": names, "dry_run": True}
        planner = Planner(parse_config({"run": run, "backends": variants}), Registry(), print)
        return {c.name: c.unavailable or "" for c in planner.plan(Gpu("a card", 0)).backends}

    return plan


def test_missing_c_compiler(reasons, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    found = reasons(BACKENDS)
    assert [name for name in found if "C compiler no-such-cc" in found[name]] == BACKENDS
    assert toolchain.eager_obstacle("cpu") is None


def test_missing_python_header(reasons, monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    found = reasons(BACKENDS[:-1])  # nexfort brings another Python
    assert [name for name in found if "needs Python.h" in found[name]] == BACKENDS[:-1]
    assert "needs Python.h" in toolchain.inductor_obstacle("cpu")


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        ("3.5.1", "needs triton>=3.6 (3.5.1 is installed)"),
        ("3.6.0+git1234", ""),
        ("3.10.0", ""),
    ],
)
def test_fused_needs_a_recent_triton_unless_it_brings_one(reasons, monkeypatch, version, reason):
    monkeypatch.setattr(availability, "version", lambda name: version if name == "triton" else "99")
    found = reasons(["fused", "new"], new={"use": "fused", "packages": ["triton==3.6.0"]})
    assert found == {"eager": "", "fused": reason, "new": ""}
