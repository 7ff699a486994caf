import pytest
from torch import nn

from bench_backends import BackendSpec, ConfigError, Unsupported, optimize
from bench_backends.core.config.settings import parse_config
from bench_backends.core.contract.requirements import Requirement
from bench_backends.core.planning import availability, checking
from bench_backends.core.planning.availability import missing_requirements, why_unavailable
from bench_backends.core.planning.planner import Planner
from bench_backends.core.protocol import ProbeReport
from bench_backends.core.registry import Registry


@pytest.mark.parametrize(
    ("modules", "reason"),
    [
        (("json",), None),
        (("torch>=2.4", "PIL >= 10, < 999"), None),
        (("absent_a>=2",), "needs absent_a>=2, which is not installed"),
        (("json", "absent_a"), "needs absent_a, which is not installed"),
        (("absent_a", "json", "absent_b"), "needs absent_a and absent_b, which are not installed"),
    ],
)
def test_only_missing_modules_are_named(modules, reason):
    assert missing_requirements(modules) == reason


@pytest.mark.parametrize(
    ("bounds", "version", "is_admitted"),
    [
        (">=0.36", "0.35.2", False),
        (">=0.36", "0.36.0.dev0", True),
        (">=2.8", "2.10.0+cpu", True),
        (">=2.8.0", "2.8", True),
        (">=1,<2", "2.0.0", False),
        ("==2.4", "2.4.1", False),
    ],
)
def test_versions_are_compared_as_numbers(bounds, version, is_admitted):
    assert Requirement.parse(f"a{bounds}").admits(version) == is_admitted


def test_a_bound_that_cannot_be_read_is_refused():
    with pytest.raises(ValueError, match="got 'a~=1'"):
        BackendSpec("mine", "a:B", requires=("a~=1",))


def pretend(monkeypatch, **versions):
    real = availability.version
    monkeypatch.setattr(availability, "version", lambda name: versions.get(name) or real(name))


def test_an_old_library_is_named_before_anything_runs(monkeypatch):
    pretend(monkeypatch, diffusers="0.34.0", torch="2.7.1")
    checked = []
    monkeypatch.setattr(checking, "probe", lambda c, **_: checked.extend(c) or ProbeReport())
    reasons = {
        "eager": None,
        "inductor": None,
        "aoti": "needs torch>=2.8 (2.7.1 is installed)",
        "attention:native": "needs diffusers>=0.35 (0.34.0 is installed)",
        "cache:magcache+inductor": "needs diffusers>=0.41 (0.34.0 is installed)",
        "newer": None,
    }
    newer = {"use": "cache:magcache", "packages": ["diffusers==0.43.0"]}

    def plan(workload):
        run = {"workload": workload, "backends": list(reasons), "dry_run": True}
        config = parse_config({"run": run, "backends": {"newer": newer}})
        return Planner(config, Registry(), print).plan(None)

    assert {each.name: each.unavailable for each in plan("flux-tiny").backends} == reasons
    assert len(checked) == 2  # the workload and inductor
    assert why_unavailable(Registry().backend("aoti")) == reasons["aoti"]
    with pytest.raises(Unsupported, match=r"attention:native needs diffusers>=0\.35"):
        optimize(nn.Linear(2, 2), "attention:native")
    with pytest.raises(ConfigError, match=r"z-image-tiny needs diffusers>=0\.36 \(0\.34\.0 is"):
        plan("z-image-tiny")


def test_a_fused_family_may_need_more_than_its_backend(monkeypatch, build, device):
    pretend(monkeypatch, diffusers="0.38.0")
    pipeline = build("qwen-image-tiny", device=device, depth=1, text_encoders=False).pipeline
    with pytest.raises(Unsupported, match=r"QwenImageTransformer2DModel needs diffusers>=0\.39"):
        optimize(pipeline, "fused")
