import onnxruntime
import pytest
import torch
from bench_onnxruntime import OnnxRuntimeOptions
from bench_onnxruntime.graph import export
from bench_onnxruntime.session import choose_providers
from torch import nn
from torch.nn.functional import (
    max_pool1d,
)

import bench_backends as bb
from bench_backends.testing import (
    check_backend,
    check_changes,
    check_plugin,
    check_restore,
    check_threads,
)
from bench_backends.toolkit.export import split_example

CPU, IDLE = "CPUExecutionProvider", "AzureExecutionProvider"  # which has no operators
CUDA = "CUDAExecutionProvider"


def small(device="cpu"):
    model = nn.Sequential(nn.Linear(8, 8), nn.SiLU())
    return model.to(device).eval(), torch.randn(3, 8, device=device)


def test_plugin_loads():
    check_plugin("bench-backends-onnxruntime")


def test_a_miniature_is_compiled_with_its_decoder(device):
    row = check_backend("onnxruntime", "flux-tiny", device=device, workload_options={"depth": 1})
    provider = CUDA if device == "cuda" else CPU
    assert [each.notes["providers"] for each in row.targets.values()] == [[provider]] * 2


def test_an_export_of_a_trained_model_holds_no_weights_and_serves_others(tmp_path):
    from diffusers import DiffusionPipeline

    name, saved = "google/ddpm-cifar10-32", tmp_path / "saved"
    settings = {"workload_options": {"steps": 2}, "out": tmp_path / "run", "keep_compiled": True}
    check_backend("onnxruntime", name, device="cpu", **settings)
    bb.export(tmp_path / "run", backend="onnxruntime", to=saved)
    assert sum(file.stat().st_size for file in saved.rglob("*")) < 10e6  # the weights are 143 MB

    pipe = DiffusionPipeline.from_pretrained(name)
    pipe.unet.conv_out.bias += 1
    call = torch.randn(1, 3, 32, 32), torch.tensor(500)
    expected = pipe.unet(*call).sample
    bb.optimize(pipe, saved=saved)
    torch.testing.assert_close(pipe.unet(*call).sample, expected, atol=1e-4, rtol=1e-4)


def test_changes_are_refused_and_it_restores_and_serves_threads(device):
    assert check_changes("onnxruntime", device=device)["load_state_dict"] == "refused"
    assert check_restore("onnxruntime", device=device) == "restored"
    check_threads("onnxruntime", device=device)


def test_another_layout_is_right_and_another_shape_is_refused(device):
    model, x = small(device)
    strided = torch.randn(8, 3, device=device).T
    expected = model(strided)
    bb.optimize(model, "onnxruntime", example=x)
    torch.testing.assert_close(model(strided), expected)
    with pytest.raises(bb.Unsupported, match=r"argument 0 was float32\[3, 8\].*\[4, 8\]"):
        model(torch.randn(4, 8, device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("on_a_side_stream", [False, True])
def test_it_waits_for_an_input_that_torch_is_still_writing(on_a_side_stream):
    model, x = small("cuda")
    expected = model(x + 1)
    bb.optimize(model, "onnxruntime", example=x)(x)
    with torch.cuda.stream(torch.cuda.Stream() if on_a_side_stream else None):
        x.add_(0)  # loading a kernel would wait for the GPU
        torch.cuda._sleep(500_000_000)
        torch.testing.assert_close(model(x.add_(1)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "is_exact"), [("highest", True), ("high", False)])
def test_it_uses_tf32_only_if_torch_may(precision, is_exact, request, optimized):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(precision)
    x, identity = torch.randn(512, 512, device="cuda"), torch.eye(512, device="cuda")
    both = optimized(lambda a, b: (a @ b, a.half() @ b.half()), x, identity)
    assert torch.equal(both(x, identity)[0], x) == is_exact


@pytest.mark.parametrize(("dtype", "is_on"), [(torch.float16, 1), (torch.float32, 0)], ids=str)
def test_tensor_cores_stay_on_for_a_graph_in_16_bits(dtype, is_on, monkeypatch):
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Linear(4, 4)).to(dtype).eval()
    x = torch.ones(1, 2, 4, 4, dtype=dtype)
    target = bb.Target("model", model, "forward", model.forward, [bb.Call((x,), {})], x.device)
    graph = export(target, *split_example(target, target.calls[0]))
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA])
    providers = choose_providers(OnnxRuntimeOptions(), torch.device("cuda"), [graph])
    assert providers[CUDA]["use_tf32"] == is_on


@pytest.mark.gpu
def test_each_output_is_on_the_device_that_eager_has_it_on(optimized):
    def results(x, step):
        return x * step, step + 1, x.sum().cpu(), step.cuda()

    inputs = torch.ones(4, device="cuda"), torch.tensor(3.0)
    torch.testing.assert_close(optimized(results, *inputs)(*inputs), results(*inputs))


@pytest.mark.gpu
def test_the_peak_memory_includes_its_copy_of_the_weights(tmp_path):
    """It goes by the whole card's use, so it needs the card alone."""
    file = tmp_path / "large.py"
    file.write_text(
        "import torch\n"
        "def build(): return torch.nn.Linear(2**14, 2**14), torch.randn(1, 2**14)  # 1 GiB"
    )
    row = check_backend("onnxruntime", f"{file}:build", device="cuda", dtype="float32")
    assert 2 < row.peak_memory_bytes / 2**30 < 4


@pytest.mark.gpu
def test_the_cpu_provider_alone_is_refused_a_model_on_a_gpu():
    model, x = small("cuda")
    with pytest.raises(bb.Unsupported, match="cannot read tensors on cuda:0"):
        bb.optimize(model, "onnxruntime", example=x, providers=[CPU])


def test_weights_above_2_gb():
    model, rows = nn.Embedding(2**19 + 2**14, 1024, _freeze=True), torch.tensor([0, 2**19 + 7])
    assert model.weight.nbytes > 2**31
    expected = model(rows)
    assert torch.equal(bb.optimize(model.eval(), "onnxruntime", example=rows)(rows), expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"providers": ["AbsentExecutionProvider", CPU]}, "has no AbsentExecutionProvider"),
        ({"providers": [IDLE]}, f"needs {CPU} among the providers, for .*Gemm"),
        ({"provider_options": {IDLE: {}}}, "not among the providers"),
    ],
)
def test_the_cpu_never_stands_in_unasked(options, cause):
    if options.get("providers") == [IDLE] and IDLE not in onnxruntime.get_available_providers():
        pytest.skip("only the CPU's build has it")
    model, x = small()
    with pytest.raises(bb.Unsupported, match=cause):
        bb.optimize(model, "onnxruntime", example=x, **options)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.mul_(2) + 1, "writes to an input"),
        (lambda x: x + 1 if x.sum() > 0 else x - 1, "data-dependent"),
        (lambda x: x + torch.randn_like(x), "random numbers"),
        (lambda x: (x + 1, x.sum().item()), "Python number"),
        (lambda x: x[x > 0], "shape of an output depends on values"),
    ],
)
def test_what_a_graph_would_get_wrong_is_refused(function, cause, optimized):
    with pytest.raises(bb.Unsupported, match=cause):
        optimized(function, torch.ones(4))


def pool(x):
    return max_pool1d(x, 2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function",
    [pool, lambda x: torch.cond(x.sum() > 0, pool, lambda x: -pool(x), [x])],
    ids=["plain", "in a branch"],
)
def test_the_cpu_runs_an_operator_that_cuda_lacks_only_if_it_is_listed(function, optimized):
    x = torch.randn(2, 6, device="cuda")
    with pytest.raises(bb.Unsupported, match=f"needs {CPU} among the providers, for .*MaxPool"):
        optimized(function, x)
    assert torch.equal(optimized(function, x, providers=[CUDA, CPU])(x), function(x))


def test_a_weight_and_a_constant_can_be_outputs(device):
    model, x = small(device)
    model.forward = lambda x: (model[0].bias, x + 1, torch.ones(2), model[0].bias)
    expected = model(x)
    torch.testing.assert_close(bb.optimize(model, "onnxruntime", example=x)(x), expected)


def test_a_tensor_that_the_example_passes_twice_is_two_inputs(optimized):
    x = torch.ones(4)
    assert torch.equal(optimized(lambda a, b: a - 2 * b, x, x)(x, x * 0), x)
