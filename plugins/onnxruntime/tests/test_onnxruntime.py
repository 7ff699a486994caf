import pytest
import torch
from torch import nn
from torch.nn.functional import max_pool1d, scaled_dot_product_attention

import bench_backends as bb
from bench_backends.testing import (
    check_backend,
    check_changes,
    check_plugin,
    check_restore,
    check_threads,
)

CPU, IDLE = "CPUExecutionProvider", "AzureExecutionProvider"  # which has no operators


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def optimized(function, *example):
    return bb.optimize(Function(function).eval(), "onnxruntime", example=example)


def small():
    return nn.Sequential(nn.Linear(8, 8), nn.SiLU()).eval(), torch.randn(3, 8)


def test_plugin_loads():
    check_plugin("bench-backends-onnxruntime")


def test_a_miniature_is_compiled_with_its_decoder():
    row = check_backend("onnxruntime", "flux-tiny", device="cpu", workload_options={"depth": 1})
    assert [each.notes["providers"] for each in row.targets.values()] == [[CPU], [CPU]]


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


def test_changes_are_refused_and_it_restores_and_serves_threads():
    assert check_changes("onnxruntime")["load_state_dict"] == "refused"
    assert check_restore("onnxruntime") == "restored"
    check_threads("onnxruntime")


def test_another_layout_is_right_and_another_shape_is_refused():
    model, x = small()
    strided = torch.randn(8, 3).T
    expected = model(strided)
    bb.optimize(model, "onnxruntime", example=x)
    torch.testing.assert_close(model(strided), expected)
    with pytest.raises(bb.Unsupported, match=r"argument 0 was float32\[3, 8\].*\[4, 8\]"):
        model(torch.randn(4, 8))


def test_weights_above_2_gb():
    model, rows = nn.Embedding(2**19 + 2**14, 1024, _freeze=True), torch.tensor([0, 2**19 + 7])
    assert model.weight.nbytes > 2**31
    expected = model(rows)
    assert torch.equal(bb.optimize(model.eval(), "onnxruntime", example=rows)(rows), expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"providers": ["AbsentExecutionProvider", CPU]}, "has no AbsentExecutionProvider"),
        ({"providers": [IDLE]}, "fallback to CPU EP has been explicitly disabled"),
        ({"provider_options": {IDLE: {}}}, "not among the providers"),
    ],
)
def test_the_cpu_never_stands_in_unasked(options, cause):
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
def test_what_a_graph_would_get_wrong_is_refused(function, cause):
    with pytest.raises(bb.Unsupported, match=cause):
        optimized(function, torch.ones(4))


def attend(x, mask):
    return scaled_dot_product_attention(x, x, x, mask)


HEADS = torch.arange(8.0).view(1, 1, 2, 4) / 8
SECOND_SEES_NOTHING = torch.tensor([[True, True], [False, False]])


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda x: x.squeeze(0).squeeze(-1) + x.sum().squeeze(0), [torch.ones(3, 1)]),
        (lambda x: x * torch.rsqrt(x.pow(2).mean() + 1e-8), [torch.full([4], 1e-5)]),
        (lambda x: ((x > 2).max(), (x > 0).max(1).values), [torch.eye(2)]),
        (lambda x: x.amax(1), [torch.eye(2).half()]),
        (lambda x: (x[:0] * 2, *[x + 1] * 2, x), [torch.eye(2)]),
        (attend, [HEADS, SECOND_SEES_NOTHING]),
        (attend, [HEADS, SECOND_SEES_NOTHING.float().log()]),
    ],
    ids=["squeeze", "epsilon", "booleans", "half", "odd outputs", "bool mask", "float mask"],
)
def test_it_computes_what_torch_does(function, inputs):
    torch.testing.assert_close(optimized(function, *inputs)(*inputs), function(*inputs))


def test_extremes_keep_nan_and_large_integers_divide_exactly():
    def results(x, n):
        extremes = x.max(), x.amin(1), *x.max(1), x.argmin(), n.max(), max_pool1d(x[None], 2)
        in_a_branch = torch.cond(n[0] > 0, lambda x: x.amax(1), lambda x: x.amin(1), [x])
        return (
            in_a_branch,
            *extremes,
            *(torch.div(n, 7, rounding_mode=each) for each in ("floor", "trunc")),
        )

    inputs = torch.tensor([[1, torch.nan, 3, 0], [4, 2, 0, 1]]), torch.tensor([2**40 + 1, -(2**60)])
    got = optimized(results, *inputs)(*inputs)
    torch.testing.assert_close(got, results(*inputs), rtol=0, atol=0, equal_nan=True)


def test_a_weight_and_a_constant_can_be_outputs():
    model, x = small()
    model.forward = lambda x: (model[0].bias, x + 1, torch.ones(2), model[0].bias)
    expected = model(x)
    torch.testing.assert_close(bb.optimize(model, "onnxruntime", example=x)(x), expected)


def test_a_tensor_that_the_example_passes_twice_is_two_inputs():
    x = torch.ones(4)
    assert torch.equal(optimized(lambda a, b: a - 2 * b, x, x)(x, x * 0), x)
