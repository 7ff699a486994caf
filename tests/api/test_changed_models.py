"""A change to a model after `optimize` takes effect, or is refused by name."""

import copy
import weakref

import diffusers
import pytest
import torch
from torch import nn

import bench_backends as bb
from bench_backends.backends.torch_private import patch_settings
from bench_backends.core.models.evidence import LayerCounter
from bench_backends.core.models.torch_private import compiler_activity
from bench_backends.testing import check_changes
from bench_backends.testing.changes import CHANGES, small_model
from support import PLANTED
from tiny_pipelines import small_flux

pytestmark = pytest.mark.slow

EVERYTHING = {*CHANGES, "load_state_dict"}
TRACED = EVERYTHING - {"a patched function"}
WEIGHTS = {"weights written through .data", "load_state_dict"}
LIVE_WEIGHTS = WEIGHTS | {"replaced weights"}


@pytest.fixture(autouse=True)
def _planted(monkeypatch):
    monkeypatch.syspath_prepend(PLANTED)
    # Past it Dynamo would run eagerly, and so follow every change.
    with patch_settings("dynamo", {"recompile_limit": 64}):
        yield


def followed(results):
    return {change for change, result in results.items() if result != "refused"}


def case(backend, follows, **options):
    return pytest.param(backend, options, follows, id=f"{backend} {options or ''}")


@pytest.mark.parametrize(
    ("backend", "options", "follows"),
    [
        case("eager", EVERYTHING),
        case("copies", set()),
        case("copiesblocks", set()),
        case("traces", TRACED - {"weights written through .data"}),
        case("dynamo:eager", TRACED),
        case("inductor", TRACED),
        case("inductor-regional", TRACED),
        case("inductor-max-autotune", TRACED),
        case("aoti", LIVE_WEIGHTS),
        case("aoti-regional", LIVE_WEIGHTS),
    ],
)
def test_each_change_is_followed_or_refused(backend, options, follows):
    results = check_changes(backend, **options)
    assert followed(results) == follows
    assert "no effect" not in results.values()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "options", "follows"),
    [
        case("inductor-regional", TRACED - {"autocast", "gradients"}, cuda_graphs=True),
        case("aoti", LIVE_WEIGHTS, cuda_graphs=True),
        case("copies", set()),
    ],
)
def test_each_change_on_a_gpu(backend, options, follows):
    assert followed(check_changes(backend, device="cuda", **options)) == follows


@pytest.mark.parametrize(
    ("backend", "dtype", "follows"),
    [
        ("fused", torch.float32, LIVE_WEIGHTS | {"training mode", "a LoRA"}),
        ("fused-fp8", torch.bfloat16, {"training mode", "autocast", "load_state_dict", "a LoRA"}),
    ],
)
def test_each_change_under_the_fused_backends(backend, dtype, follows, monkeypatch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setenv("TRITON_INTERPRET", str(int(device == "cpu")))
    assert followed(check_changes(backend, *small_flux(dtype, device))) == follows


@pytest.mark.parametrize(
    ("backend", "follows"), [("aoti", LIVE_WEIGHTS), ("inductor-regional", TRACED)]
)
@pytest.mark.filterwarnings("ignore:Inductor met a graph")
def test_each_change_to_an_export(backend, follows, tmp_path):
    (tmp_path / "small.py").write_text(
        "from bench_backends.testing.changes import small_model\n"
        "def build(): return small_model('cpu')"
    )
    settings = {"device": "cpu", "samples": 2, "out": tmp_path / "run"}
    run = bb.compare([backend], f"{tmp_path}/small.py:build", **settings)
    bb.export(run, backend, tmp_path / "export")
    assert followed(check_changes(saved=tmp_path / "export")) == follows


def test_the_check_fails_a_backend_that_claims_too_much():
    with pytest.raises(AssertionError, match=r"(?s)ignores a hook.*ignores load_state_dict"):
        check_changes("boasts")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("a number on a layer", r"eps was 1e-05, and is now 10.0 \(at blocks.0.0\)"),
        ("training mode", "training was False, and is now True"),
        ("a hook", r"a hook was added or removed \(at blocks.0.1\)"),
        ("a replaced method", "the method forward was replaced"),
        ("a patched function", "torch.nn.functional.layer_norm was replaced"),
        ("a replaced layer", "a LayerNorm was replaced by a Tanh"),
        ("a LoRA", "a LoRA or other adapter was loaded"),
        ("autocast", "autocast was off, and is now torch.bfloat16"),
        ("replaced weights", "blocks.0.1.weight was moved, cast or replaced"),
        ("weights written through .data", "blocks.0.1.weight has other values"),
    ],
)
def test_refusal_names_the_change_and_ends_with_it(change, message):
    model, inputs = small_model("cpu")
    expected = bb.optimize(model, "copies")(**inputs)
    with CHANGES[change](model), pytest.raises(bb.Unsupported, match=message):
        model(**inputs)
    assert torch.equal(model(**inputs), expected)


def test_one_value_written_in_place_is_noticed():
    model, inputs = small_model("cpu")
    bb.optimize(model, "copies").blocks[1][1].weight[3, 5] = 9
    with pytest.raises(bb.Unsupported, match=r"blocks\.1\.1\.weight has other values"):
        model(**inputs)


@pytest.mark.parametrize("backend", ["dynamo:eager", "copiesblocks"])
def test_forward_replaced_on_the_models_class_is_refused(backend, monkeypatch):
    model, inputs = small_model("cpu")
    bb.optimize(model, backend)
    monkeypatch.setattr(type(model), "forward", lambda self, x: x)
    with pytest.raises(bb.Unsupported, match=r"SmallModel\.forward was replaced"):
        model(**inputs)


def test_patch_to_a_function_of_the_models_library(monkeypatch):
    (traced, inputs), (copied, _) = small_flux(), small_flux()
    twin = copy.deepcopy(traced)
    before = bb.optimize(traced, "dynamo:eager")(**inputs)
    bb.optimize(copied, "copies")
    monkeypatch.setattr(f"{type(twin).__module__}.apply_rotary_emb", lambda x, *_, **__: x * 9)
    torch.testing.assert_close(traced(**inputs), twin(**inputs))
    assert not torch.allclose(traced(**inputs)[0], before[0], atol=1e-3)
    with pytest.raises(bb.Unsupported, match="apply_rotary_emb was replaced"):
        copied(**inputs)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(bb.Unsupported, match=r"function .*apply_rotary_emb was replaced"):
        bb.optimize(twin, "fused")


def test_patch_to_torchs_attention(monkeypatch):
    (traced, inputs), (copied, _) = small_flux(), small_flux()
    twin = copy.deepcopy(traced)
    bb.optimize(traced, "dynamo:eager")(**inputs)
    bb.optimize(copied, "copies")
    attend = nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(nn.functional, attend.__name__, lambda *a, **k: -9 * attend(*a, **k))
    torch.testing.assert_close(traced(**inputs), twin(**inputs))
    with pytest.raises(bb.Unsupported, match="scaled_dot_product_attention was replaced"):
        copied(**inputs)


class Scaled(nn.Linear):
    gain = 1

    def __init__(self):
        super().__init__(2, 2)
        self.scales = [{"up": [1.0]}]

    def forward(self, x):
        return super().forward(x) * self.gain * self.scales[0]["up"][0]


def test_settings_on_a_class_or_deep_in_containers(monkeypatch):
    model = bb.optimize(Scaled(), "copies")
    model.scales[0]["up"][0] = 5.0
    with pytest.raises(bb.Unsupported, match=r"scales\.0\.up\.0 was 1\.0"):
        model(torch.ones(2))
    monkeypatch.setattr(Scaled, "gain", 5)
    with pytest.raises(bb.Unsupported, match=r"Scaled\.gain was replaced"):
        model(torch.ones(2))


def test_the_users_own_compile_does_not_hide_a_change():
    model, inputs = small_model("cpu")
    expected = model(**inputs)
    bb.optimize(model, "copies").compile(backend="eager")
    assert torch.equal(model(**inputs), expected)
    with CHANGES["a hook"](model), pytest.raises(bb.Unsupported, match="a hook"):
        model(**inputs)


def test_saving_and_a_feature_switched_off_again_are_no_change(tmp_path):
    model, inputs = small_flux(num_layers=2)
    expected = bb.optimize(model, "copies")(**inputs)
    model.save_pretrained(tmp_path)
    model.enable_cache(diffusers.FirstBlockCacheConfig())
    model.disable_cache()
    torch.testing.assert_close(model(**inputs), expected)


def test_the_guard_keeps_no_moved_weight_alive():
    model, inputs = small_model("cpu")
    bb.optimize(model, "copies")(**inputs)
    storage = weakref.ref(model.blocks[0][1].weight.untyped_storage())
    model.half()
    assert storage() is None


def test_what_runs_around_compiled_code_may_change():
    model, inputs = small_model("cpu")
    expected = model(**inputs)
    bb.optimize(model, "copiesblocks").blocks.append(nn.Identity())
    torch.testing.assert_close(model(**inputs), expected.tanh())

    model, inputs = small_model("cpu")
    bb.optimize(model, "copies").register_forward_hook(lambda _, __, output: -output)
    torch.testing.assert_close(model(**inputs), -expected)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.last, self.calls = x.clone(), getattr(self, "calls", 0) + 1
        return self.total.add_(x) * self.calls


def test_a_models_own_state_is_no_change():
    model = bb.optimize(Counting(), "slow")
    assert [model(torch.ones(2))[0].item() for _ in range(3)] == [1, 4, 9]


def test_gradients_left_on_are_refused_only_when_used():
    model, inputs = small_model("cpu")
    expected = model(**inputs)
    bb.optimize(model, "copies")
    with torch.enable_grad():
        output = model(model(**inputs).mul_(0) + inputs["x"])
        torch.testing.assert_close(output, expected)
        with pytest.raises(bb.Unsupported, match="gives no gradients"):
            output.sum().backward()
        with pytest.raises(bb.Unsupported, match="gives no gradients"):
            model(inputs["x"].requires_grad_())


def test_example_under_autocast_is_compiled_under_it():
    model, inputs = small_model("cpu")
    run = torch.autocast("cpu", torch.bfloat16)(lambda: model(**inputs))
    expected = run()
    bb.optimize(model, "aoti", example=run)
    torch.testing.assert_close(run(), expected, atol=0.03, rtol=0)
    with pytest.raises(bb.Unsupported, match="and is now off"):
        model(**inputs)


@pytest.mark.parametrize("first", ["offload", "optimize"])
def test_compiled_code_and_its_guard_outlast_offloading(build, first):
    workload = build(
        "flux-tiny", steps=2, depth=1, text_encoders=False, call={"output_type": "latent"}
    )
    pipeline, layers = workload.pipeline, LayerCounter(workload.pipeline.transformer)
    steps = {
        "offload": lambda: pipeline.enable_model_cpu_offload(device="cpu"),
        "optimize": lambda: bb.optimize(pipeline, "traces", targets=["transformer"]),
    }
    for name in sorted(steps, key=first.__ne__):
        steps[name]()
    expected = workload.generate().images[0]
    for weight in pipeline.transformer.parameters():  # as a move to a GPU and back does
        weight.data = weight.data.clone()
    compiled = compiler_activity()
    assert [layers.count(workload.generate) for _ in range(2)] == [0, 0]
    assert compiler_activity() == compiled
    pipeline.transformer.proj_out.register_forward_hook(lambda _, __, output: -output)
    assert not torch.equal(workload.generate().images[0], expected)
