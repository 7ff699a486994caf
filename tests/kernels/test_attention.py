"""The attention kernel on its own, against float64, and as a stage."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import bench_backends as bb
from bench_backends.backends import fast_attention as stage
from bench_backends.kernels.attention import HEAD_DIMS, fast_attention

hopper = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0),
        reason="needs Hopper",
    ),
]

COMPILE = """
import torch, triton
from types import SimpleNamespace
from triton.backends.compiler import GPUTarget
from bench_backends.kernels.hopper_attention import attend

triton.runtime.driver.set_active(SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
))
for head_dim in (64, 128):
    shapes = [(1, 1, 1, head_dim), (2, 24, 4608, head_dim), (3, 5, 77, head_dim)]
    tensors = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
    [binary] = {attend(x, x, x, x, 0.1, 132, warmup=True) for x in tensors}
    print(binary.metadata.shared, "wgmma" in binary.asm["ptx"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("release", ["installed", "3.6.0"])
def test_it_compiles_for_hopper_once_for_all_shapes(release, tmp_path):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if release != "installed":
        install = ["install", "-q", "--no-deps", "--target", tmp_path, f"triton=={release}"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        variables["PYTHONPATH"] = str(tmp_path)
    lines = subprocess.check_output([sys.executable, "-c", COMPILE], env=variables, text=True)
    found = [line.split() for line in lines.splitlines()]
    assert [(int(shared) <= 227 * 1024, mma) for shared, mma in found] == [(True, "True")] * 2


def random(*shape):
    return torch.randn(shape, device="cuda").bfloat16()


def assert_right(query, key, value, got=None):
    """Row by row, so that one wrong row among thousands fails."""
    scale = query.shape[-1] ** -0.5
    got = fast_attention(query, key, value, scale) if got is None else got
    expected = (query.double() @ key.double().mT * scale).softmax(-1) @ value.double()
    assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.012


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
class TestKernel:
    pytestmark = hopper

    @pytest.mark.parametrize(
        ("batch", "heads", "queries", "keys"),
        [(1, 1, 1, 1), (2, 3, 63, 129), (1, 2, 257, 77), (3, 1, 128, 512), (2, 24, 1100, 1283)],
    )
    def test_lengths_and_batches(self, head_dim, batch, heads, queries, keys):
        query = random(batch, heads, queries, head_dim)
        assert_right(query, *random(2, batch, heads, keys, head_dim))

    def test_views_among_values_that_must_not_be_read(self, head_dim):
        whole = random(200, 2, 3, 4, head_dim + 8)
        whole[150:], whole[..., head_dim:] = torch.nan, torch.nan
        query, key, value = whole[:150, ..., :head_dim].permute(2, 1, 3, 0, 4)
        assert_right(query, key, value)
        assert_right(query, key[:1].expand(2, -1, -1, -1), value.mT.contiguous().mT)
        assert_right(random(2, 4, 9, head_dim + 1)[..., 1:], key, value)

    @pytest.mark.parametrize("peak", [0, 300, 699])
    @pytest.mark.parametrize("logit", [60, 80, 1000, -1000, 1e12])
    def test_large_logits_in_some_rows(self, head_dim, peak, logit):
        """More tiles than a GPU has programs, of which some need the second pass."""
        query, (key, value) = random(2, 40, 400, head_dim), random(2, 2, 40, 700, head_dim)
        query[..., 0] = key[..., 0] = 0
        query[:, ::3, 70:300:7, 0], key[:, :, peak, 0] = head_dim**0.5, logit
        assert_right(query, key, value)

    def test_rows_that_are_all_very_negative(self, head_dim):
        query, key, value = random(3, 1, 2, 300, head_dim)
        query[..., 0], key[..., 0] = 32, -512
        assert_right(query, key, value)

    def test_outlier_channels_and_huge_values(self, head_dim):
        query, key, value = random(3, 1, 2, 500, head_dim)
        query[..., 5] *= 30
        key[..., 5] *= 10
        assert_right(query, key, value)
        assert_right(query, key, value * 2.0**100)

    def test_in_a_cuda_graph(self, head_dim):
        inputs, graph = random(3, 1, 2, 300, head_dim), torch.cuda.CUDAGraph()
        fast_attention(*inputs, head_dim**-0.5)
        with torch.cuda.graph(graph):
            got = fast_attention(*inputs, head_dim**-0.5)
        for gain in (100, 1):
            inputs.normal_()[0] *= gain
            graph.replay()
            assert_right(*inputs, got)


class Attends(nn.Linear):
    def __init__(self):
        super().__init__(128, 128)

    def forward(self, x):
        x = super().forward(x)
        short = functional.scaled_dot_product_attention(x, x[:, :, :9], x[:, :, :9])
        causal = functional.scaled_dot_product_attention(query=x, key=x, value=x, is_causal=True)
        return functional.scaled_dot_product_attention(x, x, x, scale=0.3) + short + causal


class TestStage:
    pytestmark = hopper

    @pytest.mark.parametrize("compiler", ["eager", "inductor"])
    def test_it_takes_only_the_calls_that_it_can(self, compiler):
        model, x = Attends().to("cuda", torch.bfloat16), random(1, 16, 4096, 128)
        expected, options = model(x), {"fullgraph": True} if compiler == "inductor" else {}
        bb.optimize(model, f"fast-attention+{compiler}", example=x, **options)(x)
        with torch.profiler.profile() as profile:
            torch.testing.assert_close(model(x), expected, atol=0.05, rtol=0.02)
        counts = {event.key: event.count for event in profile.key_averages()}
        assert counts["bench_backends::fast_attention"] == 1
        assert functional.scaled_dot_product_attention is stage._torch_attention

    def test_a_model_of_which_it_takes_nothing_is_refused(self):
        with pytest.raises(bb.Unsupported, match="takes none of this model's attention"):
            bb.optimize(
                Attends().cuda().half(), "fast-attention", example=random(1, 1, 64, 128).half()
            )


def test_it_is_refused_on_a_cpu():
    with pytest.raises(bb.Unsupported, match="does not run on cpu"):
        bb.optimize(Attends(), "fast-attention")
