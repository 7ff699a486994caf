import subprocess
import sys

import pytest
import torch
from diffusers import StableAudioProjectionModel
from torch import nn

from bench_backends.core.models.evidence import LayerCounter
from bench_backends.core.models.torch_private import compiler_activity
from bench_backends.core.worker.flops import count_flops
from bench_backends.core.worker.memory import MemoryMeter


def test_attention_is_counted_on_the_cpu():
    query, context = torch.randn(2, 3, 10, 8), torch.randn(2, 3, 20, 8)
    flops = count_flops(lambda: nn.functional.scaled_dot_product_attention(query, context, context))
    assert flops == 2 * (2 * 2 * 3 * 10 * 20 * 8)


def test_torchs_own_transformer_layer_is_counted():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval().requires_grad_(False)
    linear, attention = 2 * 10 * (4 * 16 * 16 + 2 * 16 * 32), 4 * 10 * 10 * 16
    assert count_flops(lambda: layer(torch.randn(1, 10, 16))) == linear + attention


def test_code_that_was_counted_still_compiles():
    compiled = torch.compile(lambda x: x @ x, backend="eager")
    count_flops(lambda: compiled(torch.ones(2, 2)))
    before = compiler_activity().graphs
    compiled(torch.ones(2, 2))
    assert compiler_activity().graphs == before + 1


@pytest.mark.slow
def test_counting_leaves_the_import_of_inductor_to_the_compile_time():
    script = """if True:
        import sys, torch
        from bench_backends.core.worker.flops import count_flops
        count_flops(lambda: None)
        torch.cuda.is_available = lambda: True
        count_flops(lambda: None)
        assert "torch._inductor.compile_fx" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_compiling_a_vae_is_seen_to_leave_decode_eager(build):
    vae, latents = build("flux-tiny", text_encoders=False).pipeline.vae, torch.randn(1, 16, 4, 4)
    layers = LayerCounter(vae)
    eager = layers.count(lambda: vae.decode(latents))
    missed = torch.compile(vae, backend="eager").decode
    compiled = torch.compile(vae.decode, backend="eager")
    compiled(latents)
    assert layers.count(lambda: missed(latents)) == eager > 0
    assert layers.count(lambda: compiled(latents)) == 0


def test_a_call_that_only_passes_through_has_no_layer_to_compile():
    model, x = StableAudioProjectionModel(8, 8, min_value=0, max_value=32), torch.rand(1, 8)
    layers, compiled = LayerCounter(model), torch.compile(model.forward, backend="eager")
    assert layers.count(lambda: model(text_hidden_states=x)) == 0
    assert layers.count(lambda: model(x, start_seconds=x[0])) == 2
    compiled(x, start_seconds=x[0])
    assert layers.count(lambda: compiled(x, start_seconds=x[0])) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the peak")
def test_cpu_peak_memory_forgets_what_came_before():
    cpu = torch.device("cpu")
    meter = MemoryMeter(cpu)
    torch.ones(2**29, dtype=torch.uint8)
    with_tensor = meter.peak_bytes()
    assert with_tensor - MemoryMeter(cpu).peak_bytes() == pytest.approx(2**29, rel=0.1)
