"""Inductor's options, against the real compiler."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from bench_backends import ConfigError, Part, Unsupported
from bench_backends.backends.inductor import Inductor, check
from bench_backends.backends.options import InductorOptions
from bench_backends.core.models.capture import recording
from bench_backends.core.models.stacked_backend import StackedBackend
from bench_backends.core.models.torch_private import compiler_activity

KEPT = f"{__name__}:was_traced"


def was_traced(x):
    return x + torch.compiler.is_compiling()


class Probe(nn.Linear):
    def forward(self, x):
        return was_traced(torch.zeros_like(super().forward(x)))


class Breaks(nn.Linear):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


def compiled(target, **options):
    backend, pipeline = Inductor(InductorOptions(**options)), SimpleNamespace(model=target.module)
    StackedBackend({"compiler": backend}).apply(pipeline, [Part("model", "model")], [target])
    return target.module


@pytest.mark.slow
@pytest.mark.parametrize(("keep_eager", "traced"), [([], 1), ([KEPT], 0)])
def test_function_is_kept_out_of_the_graph(target_of, keep_eager, traced):
    x, original = torch.ones(2), was_traced
    assert compiled(target_of(Probe(2, 1), x), keep_eager=keep_eager)(x).item() == traced
    assert sys.modules[__name__].was_traced is original


@pytest.mark.slow
def test_settings_reach_the_lazy_compile_and_do_not_leak(target_of):
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    seen = []

    def spy(graph):
        seen.append((inductor.max_fusion_size, dynamo.recompile_limit))

    before, x = (inductor.max_fusion_size, dynamo.recompile_limit), torch.ones(2)
    target = target_of(nn.Linear(2, 2), x)
    model = compiled(target, config={"max_fusion_size": 7}, dynamo={"recompile_limit": 5})
    with inductor.patch(post_grad_custom_post_pass=spy, fx_graph_cache=False):
        model(x)
    assert seen == [(7, 5)]
    assert (inductor.max_fusion_size, dynamo.recompile_limit) == before


@pytest.mark.slow
@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 1), (False, 3)])
def test_dynamic(target_of, dynamic, graphs):
    model = compiled(target_of(nn.Linear(2, 2), torch.ones(3, 2)), dynamic=dynamic)
    before = compiler_activity().graphs
    for batch in (3, 4, 5):
        model(torch.ones(batch, 2))
    assert compiler_activity().graphs - before == graphs


def test_fullgraph_refuses_a_break(target_of):
    model = compiled(target_of(Breaks(2, 2), torch.ones(2)), fullgraph=True)
    with pytest.raises(Exception, match="graph_break"):
        model(torch.ones(2))


def test_channels_last_handles_video_convolutions(target_of):
    model = nn.ModuleList([nn.Conv2d(3, 4, 3), nn.Conv3d(3, 4, 3)])
    compiled(target_of(model), channels_last=True)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert model[1].weight.is_contiguous(memory_format=torch.channels_last_3d)


@pytest.mark.parametrize(("workload", "layers"), [("flux-tiny", 6), ("hunyuan-dit-tiny", 12)])
def test_fused_qkv_really_fuses(build, target_of, workload, layers):
    built = build(workload, text_encoders=False)
    model = built.pipeline.transformer
    with recording({"model": (model, "forward")}) as recordings:
        built.generate_other()
    args, kwargs = recordings["model"].calls[0]
    expected, target = model(*args, **kwargs), target_of(model)
    compiled(target, fuse_qkv=True)
    assert target.notes["fused_qkv_layers"] == layers
    torch.testing.assert_close(target.forward(*args, **kwargs), expected)


@pytest.mark.parametrize("option", ["fuse_qkv", "cuda_graphs"])
def test_option_that_cannot_apply_is_refused(target_of, option):
    with pytest.raises(Unsupported, match=option):
        compiled(target_of(nn.Linear(2, 2), torch.ones(2)), **{option: True})


def test_unknown_function_is_an_error():
    with pytest.raises(ConfigError, match="cannot find"):
        check(InductorOptions(keep_eager=["json:dupms"]))
