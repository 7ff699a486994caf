from pathlib import Path

import pytest

from bench_backends import ConfigError
from bench_backends.core.config.settings import RunSettings, parse_config
from bench_backends.core.config.sources import read_assignment, read_file
from bench_backends.core.planning import checking
from bench_backends.core.planning.planner import Planner
from bench_backends.core.protocol import Gpu, ProbeReport
from bench_backends.core.registry import Registry
from support import ROOT

TEXT = '[run]\nbackends = ["aoti"]\n[workload]\nprompt = "灯塔"\n'


@pytest.fixture
def plan(monkeypatch):
    """Plans as on a machine with the given GPU, without starting a process to look."""

    def make(tables, gpu=None):
        monkeypatch.setattr(checking, "probe", lambda *_, **__: ProbeReport())
        return Planner(parse_config(tables), Registry(), lambda _: None).plan(gpu)

    return make


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_file_as_editors_save_it(tmp_path, encoding, newline):
    file = tmp_path / "bench.toml"
    file.write_text(TEXT, encoding=encoding, newline=newline)
    assert read_file(file) == {"run": {"backends": ["aoti"]}, "workload": {"prompt": "灯塔"}}


@pytest.mark.parametrize("content", [b"[run]\nsamples = = 3", b"[run]\nworkload = '\xe9'"])
def test_broken_file_is_reported_with_its_line(tmp_path, content):
    (tmp_path / "bench.toml").write_bytes(content)
    with pytest.raises(ConfigError, match="line 2"):
        read_file(tmp_path / "bench.toml")


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "b.toml").write_text('[run]\nout = "results"\nworkload = "./model"')
    run = read_file(tmp_path / "b.toml")["run"]
    assert (Path(run["out"]), Path(run["workload"])) == (tmp_path / "results", tmp_path / "model")


@pytest.mark.parametrize(
    ("text", "tables"),
    [
        ("workload.height=512", {"workload": {"height": 512}}),
        ("workload.prompt=a = b", {"workload": {"prompt": "a = b"}}),
        ('run.backends=["a", "b"]', {"run": {"backends": ["a", "b"]}}),
        ('backends."a.b".options={x = true}', {"backends": {"a.b": {"options": {"x": True}}}}),
    ],
)
def test_assignment(text, tables):
    assert read_assignment(text) == tables


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"rnu": {}}, "Did you mean 'run'"),
        ({"samples": 3}, r"belongs in \[run\]"),
        ({"workload": "flux-dev"}, "set run.workload"),
        ({"run": {"samples": True}}, "run.samples: expected a valid integer"),
        ({"run": {"timeout": float("inf")}}, "timeout"),
        ({"backends": {"x": 3}}, "backends.x: expected a table"),
        ({"backends": {"x": {"env": {"A": 1.5}}}}, "backends.x.env"),
    ],
)
def test_mistake(tables, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(tables)


@pytest.mark.parametrize(
    ("gpu", "workload", "dtype"),
    [
        (None, "flux-tiny", "float32"),
        (Gpu("small", 24 * 2**30), "flux2-klein", "bfloat16"),
        (Gpu("large", 79 * 2**30), "flux-dev", "bfloat16"),
    ],
)
def test_the_repositorys_file_leaves_the_choice_to_the_machine(plan, gpu, workload, dtype):
    tables = read_file(ROOT / "bench.toml")
    assert parse_config(tables).run == RunSettings()
    made = plan(tables, gpu)
    assert (made.cells[0].case.workload.spec.name, made.cells[0].case.dtype) == (workload, dtype)
    stock = ["eager", "inductor-regional"]
    assert [c.name for c in made.backends] == stock + ["fused"] * bool(gpu)


def test_fused_is_a_default_only_for_its_models():
    registry = Registry()
    OTHERS = ("sdxl", "lumiere", "toy")
    is_default = registry.backends["fused"].default
    joined = {name for name in registry.workloads if is_default(name, "cuda")}
    assert joined == {name for name in registry.workloads if not name.startswith(OTHERS)}
    for name, spec in registry.workloads.items():
        if repository := spec.defaults.get("repository"):
            assert is_default(repository, "cuda") == (name in joined)
    assert not is_default("google/ddpm-cifar10-32", "cuda")


@pytest.mark.parametrize(
    ("index", "has_fused"),
    [
        ('{"_class_name": "FluxPipeline"}', True),
        ('\ufeff{"_class_name": "HunyuanDiTPipeline"}', True),
        ('{"_class_name": "StableDiffusion3Pipeline"}', True),
        ('{"_class_name": "StableDiffusionXLPipeline"}', False),
        ("[]", False),
        ("{", False),
    ],
)
def test_fused_is_a_default_for_a_folder_of_its_models(plan, tmp_path, index, has_fused):
    (tmp_path / "model_index.json").write_text(index)
    tables = {"run": {"workload": str(tmp_path)}}
    on_gpu, on_cpu = plan(tables, Gpu("large", 79 * 2**30)), plan(tables)
    assert ("fused" in [backend.name for backend in on_gpu.backends]) == has_fused
    assert "fused" not in [backend.name for backend in on_cpu.backends]


def test_eager_runs_first_and_once(plan):
    for backends in ("aoti", "aoti, eager"):
        made = plan({"run": {"backends": backends}})
        assert [backend.name for backend in made.backends] == ["eager", "aoti"]


def test_options_are_merged_over_a_preset(plan):
    variant = {"use": "inductor-max-autotune", "options": {"config": {"epilogue_fusion": True}}}
    options = plan({"run": {"backends": "x"}, "backends": {"x": variant}}).backends[1].stack.options
    assert options["mode"] == "max-autotune"
    assert (options["config"]["epilogue_fusion"], options["config"]["conv_1x1_as_mm"]) == (
        True,
        True,
    )


def test_id_follows_what_is_measured_and_nothing_else(plan):
    def row_id(run=None, **tables):
        made = plan({"run": {"backends": "aoti", **(run or {})}, **tables})
        return made.cells[1].id

    assert row_id() == row_id(run={"samples": 9, "repeats": 2}) == row_id(workload={"height": 64})
    others = [
        row_id(workload={"height": 32}),
        row_id(run={"dtype": "bfloat16"}),
        row_id(backends={"aoti": {"options": {"fuse_qkv": True}}}),
    ]
    assert len({row_id(), *others}) == 4
