"""Plain modules: the user's own, transformers models, and Lumiere."""

import inspect
import sys

import pytest
import torch
import transformers

from bench_backends import Call, ConfigError
from bench_backends.core.worker.accuracy import follow
from bench_backends.core.worker.distance import distance
from bench_backends.toolkit.pipelines.declared import as_declared
from bench_backends.workloads import custom, hub
from bench_backends.workloads.module import rearranged
from bench_backends.workloads.options import CustomOptions, HubOptions
from support import ROOT, bench, doc_blocks

CODE = """
import torch
from neighbour import WIDTH

def plain(batch, depth=1):
    layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(depth)]
    return torch.nn.Sequential(*layers, torch.nn.Dropout()), torch.randn(batch, WIDTH)

def batched(batch=8):
    return plain(batch)

def by_name():
    first, second = {"input": torch.tensor([1, 2])}, {"input": torch.tensor([3, 4])}
    return torch.nn.Embedding(9, 4), first, second

def forgetful():
    return torch.nn.Linear(2, 2)

def pipeline():
    import tiny_pipelines
    return tiny_pipelines.sdxl()
"""


@pytest.fixture
def code(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my modèl.py").write_text(CODE)
    (tmp_path / "neighbour.py").write_text("WIDTH = 6")
    return f"{tmp_path}/my modèl.py"


def test_function_gets_the_settings_that_it_asks_for(build, code):
    workload = build(f"{code}:plain", torch.bfloat16, batch=3, arguments={"depth": 2})
    output = workload.generate()
    assert (output.shape, output.dtype) == ((3, 6), torch.bfloat16)
    assert workload.describe()["parameters"] == {"model": 2 * 42}
    assert torch.equal(workload.generate(), output)
    assert not torch.equal(workload.generate_other(), output)


def test_function_gets_the_number_that_it_declares_even_from_quotes(build, code):
    workload = build(f"{code}:plain", arguments={"depth": "2"})
    assert workload.describe()["parameters"] == {"model": 2 * 42}


def test_only_what_is_declared_a_number_or_boolean_loses_its_quotes():
    def function(a: bool, b: "float | None", c: int | str, d, e="", f=True, g: int = 0): ...

    typed = {"a": "False", "b": "0.5", "c": "1", "d": "1", "e": "1", "f": "false", "g": "x"}
    converted = as_declared(typed, inspect.signature(function).parameters)
    assert converted == typed | {"a": False, "b": 0.5, "f": False}


@pytest.mark.parametrize(("options", "batch"), [({}, 8), ({"batch": 1}, 1)])
def test_functions_own_batch_holds_unless_one_is_set(build, code, options, batch):
    workload = build(f"{code}:batched", **options)
    assert workload.generate().shape == (batch, 6)
    assert workload.options.batch == options.get("batch")


def test_keyword_inputs_and_a_second_set(build, code):
    workload = build(f"{code}:by_name")
    assert torch.equal(workload.generate_other(), workload.pipeline.model.weight[3:5])


def test_function_that_returns_a_pipeline(build, code):
    workload = build(f"{code}:pipeline", steps=2, width=32, height=16)
    assert workload.image(workload.generate()).size == (32, 16)


def test_module_in_the_current_folder(build, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "importable.py").write_text(CODE)
    assert build("importable:plain").generate().shape == (1, 6)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("plian", {}, "Did you mean 'plain'"),
        ("plain", {"arguments": {"dept": 1}}, "unexpected keyword argument 'dept'"),
        ("plain", {"height": 64}, "takes no height"),
        ("by_name", {"batch": 2}, "takes no batch"),
        ("forgetful", {}, r"returned Linear; .*\(model, inputs\)"),
    ],
)
def test_mistake_in_own_code(build, code, function, options, message):
    with pytest.raises(ConfigError, match=message):
        build(f"{code}:{function}", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 2, "arguments": {"batch": 3}}, "workload.batch is set too"),
        ({"arguments": {"dtype": "float16"}}, "set run.dtype"),
    ],
)
def test_argument_cannot_contradict_what_the_result_would_say(options, message):
    assert CustomOptions(source="m:f", arguments={"batch": 3, "seed": 1}).batch is None
    with pytest.raises(ValueError, match=message):
        CustomOptions(source="m:f", **options)


def test_code_that_cannot_be_imported_is_found_before_the_run(tmp_path):
    (tmp_path / "broken.py").write_text("def build(:")
    with pytest.raises(ConfigError, match=r"SyntaxError.*line 1"):
        custom.check(CustomOptions(source=f"{tmp_path}/broken.py:build"))


@pytest.mark.parametrize("tensor", [torch.arange(6.0), torch.zeros(3), torch.arange(4)])
def test_second_inputs_always_differ(tensor):
    [other], _ = rearranged(Call((tensor,), {}))
    assert (other.shape, other.dtype) == (tensor.shape, tensor.dtype)
    assert not torch.equal(other, tensor)


@pytest.mark.slow
def test_the_manuals_own_model(tmp_path):
    file = ROOT / "examples/my_model.py"
    assert doc_blocks("docs/workloads.md", "python")[0] in file.read_text()
    arguments = ["--workload", f"{file}:build", "--batch", "2", "--device", "cpu", "--samples", "2"]
    row = bench(tmp_path, *arguments, "--backends", "dynamo:eager").ok("dynamo:eager")
    assert row["targets"]["model"]["inputs"] == {"src": "float32[2, 128, 256]"}
    assert row["pipeline"] is None


@pytest.mark.slow
def test_transformers_model_from_the_hub(tmp_path):
    arguments = (
        "--workload distilbert/distilgpt2 --device cpu --samples 2 --set workload.text_tokens=8"
    )
    row = bench(tmp_path, *arguments.split(), "--backends", "dynamo:aot_eager").ok(
        "dynamo:aot_eager"
    )
    assert (row["model"]["class"], row["model"]["summary"]) == (
        "GPT2LMHeadModel",
        "pretrained weights",
    )
    assert row["targets"]["model"]["inputs"] == {"input_ids": "int64[1, 8]"}
    assert row["targets"]["model"]["compiled"]


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    "config",
    [
        transformers.BertConfig(vocab_size=50, max_position_embeddings=20, **SMALL),
        transformers.T5Config(vocab_size=50, d_model=16, num_layers=1, num_heads=2),
        transformers.ViTConfig(image_size=32, **SMALL),
    ],
    ids=lambda config: config.model_type,
)
def test_kinds_of_transformers_model_from_a_configuration_alone(tmp_path, build, config):
    config.save_pretrained(tmp_path)
    workload = build(str(tmp_path), weights="random", batch=2)
    first, other = workload.generate()[0], workload.generate_other()[0]
    assert (len(first), first.shape) == (2, other.shape)
    assert not torch.allclose(first, other)
    with pytest.raises(ConfigError, match="leave steps out"):
        hub.check(HubOptions(source=str(tmp_path), steps=3))


@pytest.mark.slow
def test_lumiere_at_full_size_has_all_its_tensors(lumiere_path, build):
    model = build("lumiere").pipeline.model
    assert (len(model.parameters()), len(list(model.named_parameters()))) == (15, 222)
    assert not any(weight.requires_grad for _, weight in model.named_parameters())


@pytest.mark.slow
def test_faults_deep_in_full_lumiere_stand_far_above_tf32(lumiere_path, build, monkeypatch):
    workload = build("lumiere", batch=1, height=64, width=64, frames=4)
    model, exact = workload.pipeline.model, workload.generate()

    def in_tf32(x):
        return ((x.contiguous().view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)

    def error_with(owner, name, replacement):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, replacement)
            return distance(workload.generate(), exact).overall

    def conv2d(x, weight, **options):
        return torch.conv2d(in_tf32(x), in_tf32(weight), **options)

    rounding = error_with(torch.nn.functional, "conv2d", conv2d)
    assert 0 < rounding < 0.003
    for layer in ("convs.1", "attns.0", "model.mids.1"):
        assert error_with(model.get_submodule(layer), "forward", lambda x, **_: x) > 20 * rounding


@pytest.mark.parametrize("layer", ["convs.0", "attns.0", "model.mids.1"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_lumieres_accuracy_check_can_fail(lumiere_path, build, baseline_of, layer, dtype):
    workload = build("lumiere-tiny", dtype)
    baseline = baseline_of(workload)
    limits = baseline.limits(baseline.main, None)
    assert follow(baseline.main, limits).fault is None
    workload.pipeline.model.get_submodule(layer).forward = lambda x, **_: x
    assert "above the limit" in follow(baseline.main, limits).fault
