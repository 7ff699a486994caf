"""The stage `sparse-attention`: which calls it makes sparse, alone and in stacks."""

from types import SimpleNamespace

import diffusers as d
import pytest
import torch

import bench_backends as bb
from bench_backends.backends.options import SparseOptions
from bench_backends.backends.sparse_attention import text_tokens
from bench_backends.kernels import attention
from fused_checks import error, seeded
from support import PLANTED, planted_environment

CALL = {"height": 272, "width": 496, "num_frames": 61, "output_type": "latent"}
"""8,432 tokens."""


@pytest.mark.parametrize(
    ("channels", "latents", "batch", "tokens", "text"),
    [
        (16, [(2, 16, 21, 60, 104)], 2, 32760, 0),  # Wan
        (64, [(1, 16384, 64)], 1, 16896, 512),  # FLUX
        (16, [(2, 13, 16, 60, 90)], 2, 17776, 226),  # CogVideoX
        (16, [(16, 1, 256, 256)] * 3, 3, 16480, 96),  # Z-Image
        (4, [(2, 4, 256, 256)], 2, 16384, 0),  # a U-Net's second level
        (4, [(1, 4, 100, 100)], 1, 9000, 0),  # nothing fits
        (None, [(1, 9000, 8)], 1, 9100, 0),
    ],
)
def test_text_is_what_the_latents_leave_over(channels, latents, batch, tokens, text):
    model = SimpleNamespace(config=SimpleNamespace(in_channels=channels))
    tensors = [torch.empty(shape, device="meta") for shape in latents]
    assert text_tokens(model, tensors, torch.empty(batch, 1, tokens, 0)) == text


@pytest.mark.parametrize(
    "wrong", [{"density": 0}, {"density": 1.1}, {"density": float("nan")}, {"dense_steps": -1}]
)
def test_options_out_of_range_are_refused(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        SparseOptions(name="sparse-attention", **wrong)


@pytest.mark.slow
def test_only_the_calls_that_skip_work_are_left_to_the_final_pictures(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(PLANTED)
    monkeypatch.setenv("PYTHONPATH", planted_environment()["PYTHONPATH"])
    options = {"steps": 4, "depth": 1, "height": 32, "width": 32}
    run = bb.compare(
        ["thins", "thinsunsaid", "thins-as-if-lossless"],
        "flux-tiny",
        workload_options=options,
        targets=["transformer"],
        device="cpu",
        samples=2,
        out=tmp_path,
    )
    eager, thins, unsaid, undeclared = run
    assert (thins.status, thins.lossy, thins.flops) == ("ok", True, None)
    assert round(thins.skipped_share * 4 * eager.flops / 10**4, 6) in (1, 2, 3)
    assert thins.step.timer == "generation"
    assert thins.skips_on_random_weights
    assert unsaid.status == "inaccurate"
    assert "above the limit" in unsaid.reason
    assert (undeclared.status, "skips_work" in undeclared.reason) == ("failed", True)


@pytest.mark.gpu
class TestOnHopper:
    @pytest.fixture
    def pipeline(self):
        if torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs Hopper")
        model = d.WanTransformer3DModel(
            num_attention_heads=4, ffn_dim=512, num_layers=3, text_dim=32
        )
        scheduler = d.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True
        )
        vae = d.AutoencoderKLWan(base_dim=4, num_res_blocks=1).cuda()
        return d.WanPipeline(None, None, vae, scheduler, seeded(model, "cuda").bfloat16())

    @pytest.fixture
    def calls(self, monkeypatch):
        """For each long call of our kernels, whether it was sparse."""
        seen, attend = [], attention.attend

        def watched(operands, inputs, scale, mask=None, plan=None):
            if inputs[1].shape[2] > 8000:
                seen.append((operands, plan is not None))
            return attend(operands, inputs, scale, mask, plan)

        monkeypatch.setattr(attention, "attend", watched)
        return seen

    @staticmethod
    def generate(pipeline, steps=6):
        text = torch.randn(2, 1, 8, 32, generator=torch.manual_seed(1)).cuda()
        prompts = {"prompt_embeds": text[0], "negative_prompt_embeds": text[1], "guidance_scale": 2}
        return pipeline(
            **CALL, **prompts, num_inference_steps=steps, generator=torch.manual_seed(0)
        )[0]

    @pytest.mark.parametrize(
        ("rest", "operands"),
        [
            ("eager", torch.bfloat16),
            ("inductor-regional", torch.bfloat16),
            ("inductor", torch.bfloat16),
            ("aoti-regional", torch.bfloat16),
            ("fused", torch.bfloat16),
            ("fused-int8", torch.int8),
            ("fused-fp8", torch.float8_e4m3fn),
        ],
    )
    def test_the_first_steps_and_layers_stay_dense(self, pipeline, calls, rest, operands):
        expected = self.generate(pipeline)
        example = {"example": lambda: self.generate(pipeline, 1)} if "aoti" in rest else {}
        bb.optimize(pipeline, f"sparse-attention+{rest}", targets=["transformer"], **example)
        first = self.generate(pipeline)
        assert 0 < error(first, expected) < 0.2
        calls.clear()
        assert torch.equal(self.generate(pipeline), first)
        assert [is_sparse for _, is_sparse in calls] == [False] * 12 + [False, False, True] * 8
        assert {each for each, _ in calls} == {operands}

    def test_under_the_users_own_compile(self, pipeline, calls):
        graphs = []
        bb.optimize(pipeline, "sparse-attention", targets=["transformer"])
        pipeline.transformer.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
        self.generate(pipeline)
        assert any("sparse_fast_attention" in graph.code for graph in graphs)
        assert [is_sparse for _, is_sparse in calls] == [False] * 12 + [False, False, True] * 8

    def test_under_a_cache_and_after_restore(self, pipeline, calls):
        expected = self.generate(pipeline)
        options = {"schedule": "xx-x-x", "dense_steps": 1, "dense_layers": 0}
        bb.optimize(
            pipeline, "sparse-attention+cache:extrapolate+fused", targets=["transformer"], **options
        )
        self.generate(pipeline)
        calls.clear()
        self.generate(pipeline)
        assert [is_sparse for _, is_sparse in calls] == [False] * 6 + [True] * 18
        assert torch.equal(self.generate(bb.restore(pipeline)), expected)

    def test_what_it_cannot_serve_is_refused(self, pipeline):
        with pytest.raises(bb.Unsupported, match="set dense_steps = 0"):
            bb.optimize(pipeline.transformer, "sparse-attention")
        with pytest.raises(bb.Unsupported, match="set cuda_graphs = false"):
            bb.optimize(
                pipeline, "sparse-attention+inductor", cuda_graphs=True, targets=["transformer"]
            )
        small = {
            "height": 64,
            "width": 64,
            "num_frames": 1,
            "guidance_scale": 1,
            "output_type": "latent",
        }
        small |= {"prompt_embeds": torch.randn(1, 8, 32).cuda(), "num_inference_steps": 1}
        with pytest.raises(bb.Unsupported, match="8,192 tokens or more"):
            bb.optimize(pipeline, "sparse-attention", example=small)
