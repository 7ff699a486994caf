"""Each family in its own pipeline, and with what the ecosystem puts around its blocks."""

import copy
import gc

import diffusers as d
import pytest
import torch
from PIL import Image

from bench_backends import ConfigError, Unsupported, optimize
from bench_backends.toolkit.fused.stream import Handover, Stream
from bench_backends.toolkit.pipelines.seeded import seed_weights
from support import doc_blocks
from tiny_pipelines import SMALL_FLUX, small_flux, small_flux_inputs

PROMPTS = ["a cat", "two dogs that chase a red ball across a lawn, seen from far above"]
GUIDED = {
    "wan": {"guidance_scale": 4.0, "negative_prompt": ["blur"] * 2, "num_frames": 5},
    "qwen-image": {"true_cfg_scale": 4.0, "negative_prompt": ["blur"] * 2},
    "flux2-klein": {"guidance_scale": 4.0},
    "z-image": {"guidance_scale": 4.0, "negative_prompt": ["blur"] * 2},
}
LIMITS = {"fused": 0.04, "fused-fp8": 0.2, "fused-int8": 0.07}
"""Of whole generations in bfloat16, against eager's. Guidance multiplies a step's error."""


def error(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()


def generator_of(workload, family, height=32, width=48, prompts=PROMPTS):
    call = GUIDED[family] | {"height": height, "width": width, "num_inference_steps": 2}
    call |= {"prompt": prompts, "output_type": "latent"}
    if "negative_prompt" in call:
        call["negative_prompt"] = call["negative_prompt"][: len(prompts)]
    if height == 32:
        call |= {"max_sequence_length": 72 if family in ("qwen-image", "z-image") else 8}
    if family == "flux2-klein":
        workload.pipeline.register_to_config(is_distilled=False)
        call["text_encoder_out_layers"] = (1, 1, 1)
    # Z-Image's pipeline rewrites the list of prompts.
    return lambda: workload.pipeline(**copy.deepcopy(call), generator=torch.manual_seed(0))[0]


def denoisers(pipeline):
    return [name for name in ("transformer", "transformer_2") if getattr(pipeline, name, None)]


@pytest.mark.parametrize("family", GUIDED)
def test_guided_generation_equals_eager_in_float32(build, device, family):
    workload = build(f"{family}-tiny", device=device, depth=1)
    generate = generator_of(workload, family)
    expected = generate()
    optimize(workload.pipeline, "fused", targets=denoisers(workload.pipeline))
    assert 0 < error(generate(), expected) < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fused-fp8", "fused-int8"])
@pytest.mark.parametrize("family", GUIDED)
def test_generation_in_8_bits_is_near_eager(build, device, family, backend):
    workload = build(f"{family}-tiny", torch.bfloat16, device, depth=1)
    generate = generator_of(workload, family, prompts=PROMPTS[:1])
    expected = generate()
    optimize(workload.pipeline, backend, targets=denoisers(workload.pipeline))
    assert 0 < error(generate(), expected) < LIMITS[backend]
    weights = dict(workload.pipeline.transformer.named_parameters())
    freed = [name for name, weight in weights.items() if not weight.numel()]
    assert any("to_q" in name for name in freed)
    assert not any("mod" in name or "embed" in name for name in freed)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", LIMITS)
@pytest.mark.parametrize("family", GUIDED)
def test_guided_generation_at_full_width(build, family, backend):
    gc.collect()  # an earlier test's text encoder
    workload = build("wan-1.3b" if family == "wan" else family, torch.bfloat16, "cuda", depth=1)
    calls = [generator_of(workload, family, 720, 880, each) for each in (PROMPTS, PROMPTS[1:])]
    expected = [call() for call in calls]
    optimize(workload.pipeline, backend, targets=["transformer"])
    for call, each in zip(calls, expected, strict=True):
        assert 0 < error(call(), each) < LIMITS[backend]


def seeded(model, device):
    seed_weights(model, 0, "transformer")
    return model.eval().to(device)


def assert_fuses(model, limit=2e-5, **inputs):
    expected = model(**inputs)[0]
    assert 0 < error(optimize(model, "fused")(**inputs)[0], expected) < limit


WAN = {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 32, "num_layers": 2}


def test_wan_from_an_image(device):
    config = {"text_dim": 8, "image_dim": 8, "added_kv_proj_dim": 32, "in_channels": 36}
    assert_fuses(
        seeded(d.WanTransformer3DModel(**WAN, **config), device),
        hidden_states=torch.randn(2, 36, 2, 4, 6, device=device),
        timestep=torch.tensor([900, 100], device=device),
        encoder_hidden_states=torch.randn(2, 512, 8, device=device),
        encoder_hidden_states_image=torch.randn(2, 5, 8, device=device),
    )


@pytest.mark.parametrize("cross_attn_norm", [True, False])
def test_wan_with_a_timestep_for_each_token_and_norms_in_float32(device, tmp_path, cross_attn_norm):
    model = d.WanTransformer3DModel(**WAN, text_dim=8, cross_attn_norm=cross_attn_norm)
    seeded(model, "cpu").save_pretrained(tmp_path)
    model = d.WanTransformer3DModel.from_pretrained(tmp_path, torch_dtype=torch.half).to(device)
    assert model.blocks[0].scale_shift_table.dtype == torch.float32
    assert_fuses(
        model,
        limit=3e-3,
        hidden_states=torch.randn(2, 16, 2, 4, 6, device=device).half(),
        timestep=torch.randint(1000, (2, 12), device=device),
        encoder_hidden_states=torch.randn(2, 3, 8, device=device).half(),
    )


def test_qwen_image_that_edits_at_a_timestep_of_zero(device):
    config = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}
    config |= {"axes_dims_rope": (4, 6, 6), "joint_attention_dim": 8, "zero_cond_t": True}
    assert_fuses(
        seeded(d.QwenImageTransformer2DModel(**config), device),
        hidden_states=torch.randn(2, 10, 64, device=device),
        encoder_hidden_states=torch.randn(2, 3, 8, device=device),
        encoder_hidden_states_mask=torch.tensor([[1, 0, 1], [1, 1, 0]], device=device),
        timestep=torch.tensor([0.9, 0.4], device=device),
        img_shapes=[[(1, 2, 3), (1, 2, 2)]] * 2,
    )


VIDEO_VAES = {
    "wan": lambda: d.AutoencoderKLWan(base_dim=4, dim_mult=[1, 2, 4, 4], num_res_blocks=1),
    "wan 5B": lambda: d.AutoencoderKLWan(
        base_dim=4,
        num_res_blocks=1,
        is_residual=True,
        in_channels=12,
        out_channels=12,
        patch_size=2,
    ),
    "qwen-image": lambda: d.AutoencoderKLQwenImage(base_dim=4, num_res_blocks=1),
}


@pytest.mark.parametrize(("kind", "frames"), [("wan", 4), ("wan 5B", 3), ("qwen-image", 1)])
def test_video_decoder(device, kind, frames):
    vae, latents = VIDEO_VAES[kind]().eval().to(device), torch.randn(2, 16, frames, 1, 2).to(device)
    for name, weight in vae.named_parameters():
        weight.mul_(1 + torch.randn_like(weight) / 3 if "gamma" in name else 1)
    pipeline = d.WanPipeline(None, None, None, None, d.WanTransformer3DModel(**WAN).to(device))
    pipeline.vae = vae
    expected = vae.decode(latents).sample
    optimize(pipeline, "fused", targets=["vae.decode"])
    for _ in range(2 if device == "cuda" else 1):
        assert 0 < error(vae.decode(latents).sample, expected) < (1e-5 if device == "cpu" else 3e-3)


@pytest.fixture
def flux(build, device):
    return build("flux-tiny", device=device, depth=1).pipeline


def flux_latents(pipeline, **call):
    size = {"height": 32, "width": 48, "num_inference_steps": 2, "max_sequence_length": 4}
    call = {"prompt": "a cat", "output_type": "latent", **size, **call}
    return pipeline(**call, generator=torch.manual_seed(0))[0]


def test_flux_with_a_controlnet(flux, device):
    config = {**flux.transformer.config, "num_layers": 1, "num_single_layers": 1}
    controlnet = seeded(d.FluxControlNetModel.from_config(config), device)
    pipeline = d.FluxControlNetPipeline(**flux.components, controlnet=controlnet)
    call = {"control_image": torch.rand(1, 3, 32, 48)}
    expected = flux_latents(pipeline, **call)
    assert error(flux_latents(pipeline, **call, controlnet_conditioning_scale=0.0), expected) > 0.01
    optimize(pipeline, "fused", example=lambda: flux_latents(pipeline, **call))
    assert "forward" in vars(controlnet.transformer_blocks[0])
    assert 0 < error(flux_latents(pipeline, **call), expected) < (2e-5 if device == "cpu" else 2e-3)


def test_flux_kontext(flux):
    pipeline = d.FluxKontextPipeline(**flux.components)
    call = {"image": torch.rand(1, 3, 32, 32), "max_area": 32 * 48, "_auto_resize": False}
    expected = flux_latents(pipeline, **call)
    assert 0 < error(flux_latents(optimize(pipeline, "fused"), **call), expected) < 2e-5


@pytest.mark.parametrize("is_on_first", [True, False])
def test_first_block_cache_before_or_after_fusing(flux, is_on_first):
    config, call = d.FirstBlockCacheConfig(threshold=10), {"num_inference_steps": 3}
    uncached = flux_latents(flux, **call)
    flux.transformer.enable_cache(config)
    expected = flux_latents(flux, **call)
    assert error(uncached, expected) > 0.001
    if not is_on_first:
        flux.transformer.disable_cache()
    optimize(flux, "fused")
    if not is_on_first:
        assert error(flux_latents(flux, **call), uncached) < 2e-5
        flux.transformer.enable_cache(config)
    assert 0 < error(flux_latents(flux, **call), expected) < 2e-5
    flux.transformer.disable_cache()
    assert 0 < error(flux_latents(flux, **call), uncached) < 2e-5


def test_hooks_around_the_blocks_run_at_every_call(device):
    model, inputs = small_flux(device=device, num_single_layers=1)
    eager, gains = copy.deepcopy(model), [2.0]
    optimize(model, "fused")(**inputs)
    for each in (eager, model):
        each.x_embedder.register_forward_hook(lambda _, __, out: out * gains[0])
        each.transformer_blocks[0].register_forward_hook(
            lambda _, __, out: (out[0], out[1] + gains[0])
        )
    for gains[0] in (2.0, 3.0):
        assert error(model(**inputs)[0], eager(**inputs)[0]) < 2e-5


@pytest.mark.parametrize("is_controlled", [False, True])
def test_sums_that_are_left_to_the_next_block_reach_whoever_kept_them(device, is_controlled):
    model, inputs = small_flux(device=device, num_layers=3, num_single_layers=3)
    controlnet = seeded(d.FluxControlNetModel.from_config(model.config), device)
    control = inputs | {"controlnet_cond": inputs["hidden_states"]}
    expected = controlnet(**control)
    torch.testing.assert_close(optimize(controlnet, "fused")(**control), expected)
    names = "controlnet_block_samples", "controlnet_single_block_samples"
    assert_fuses(
        model, **inputs, **dict(zip(names, expected, strict=True)) if is_controlled else {}
    )


def test_a_sum_that_the_next_block_does_not_get_is_an_error(device):
    handover, x = Handover(), torch.ones(1, 2, 8, device=device)
    with handover.around_block(is_followed=True):
        stream = Stream(x)
        stream.add(x[0])
        room = stream.result()
    with pytest.raises(Unsupported, match="changed a block's result"), handover.around_block(False):
        Stream(room + 1)


@pytest.mark.parametrize("backend", ["fused-fp8", "fused-int8"])
@pytest.mark.parametrize("skip", ["proj_mlp", "proj_out", "to_k", "net.2", "norm*"])
def test_skipped_layers_keep_their_weights(device, backend, skip):
    model, inputs = small_flux(torch.bfloat16, device, num_single_layers=1)
    expected = model(**inputs)[0]
    assert error(optimize(model, backend, skip=[skip])(**inputs)[0], expected) < 0.05
    kept = {
        name for name, weight in model.named_parameters() if "blocks" in name and weight.dim() == 2
    }
    assert kept
    assert all(skip.strip("*") in name or "attn.to_" in name for name in kept)


def test_skip_that_cannot_apply(device):
    model, _ = small_flux(torch.bfloat16, device)
    with pytest.raises(ConfigError, match="'to_z' matches no linear layer"):
        optimize(model, "fused-int8", skip=["to_z"])
    with pytest.raises(ConfigError, match="fused puts none there"):
        optimize(model, "fused", skip=["to_q"])


def test_parts_that_it_has_no_code_for_stay_eager(flux, device):
    flux.vae = d.AutoencoderTiny().to(device)
    with pytest.raises(Unsupported, match=r"no code for AutoencoderTiny\.decode"):
        optimize(flux, "fused", targets=["transformer", "vae.decode"])
    with pytest.warns(UserWarning, match="is left eager: .*no code for") as caught:
        optimize(flux, "fused", targets="all")
    left = {str(each.message).split()[0] for each in caught if "left eager" in str(each.message)}
    assert {"vae.decode", "text_encoder", "text_encoder_2"} <= left
    assert "forward" in vars(flux.transformer.transformer_blocks[0])


def test_a_plugins_family_as_the_manual_shows_it(device, tmp_path, monkeypatch):
    for block in doc_blocks("docs/fused.md", "python")[1:]:
        (tmp_path / block.partition("\n")[0].removeprefix("# ")).write_text(block)
    (info := tmp_path / "chroma-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: chroma\nVersion: 1")
    (info / "entry_points.txt").write_text("[bench_backends]\nchroma = chroma_plugin")
    monkeypatch.syspath_prepend(tmp_path)
    config = SMALL_FLUX | {"num_single_layers": 2, "approximator_hidden_dim": 16}
    del config["pooled_projection_dim"]
    model, inputs = (
        seeded(d.ChromaTransformer2DModel(**config), device),
        small_flux_inputs(device=device),
    )
    del inputs["pooled_projections"]
    assert_fuses(model, **inputs)
    with pytest.raises(Unsupported, match="the argument attention_mask"):
        model(**inputs, attention_mask=torch.ones(1, 5, device=device))


def test_flux2_with_a_reference_image_and_its_decoder(build, device):
    pipeline = build("flux2-klein-tiny", device=device, depth=1).pipeline
    call = {"image": Image.effect_noise((64, 64), 50).convert("RGB"), "output_type": "pt"}
    call |= {
        "height": 16,
        "width": 16,
        "num_inference_steps": 1,
        "text_encoder_out_layers": (1, 1, 1),
    }
    expected = flux_latents(pipeline, **call)
    got = flux_latents(optimize(pipeline, "fused"), **call)
    assert "forward" in vars(pipeline.vae.decoder)
    assert 0 < error(got, expected) < (2e-5 if device == "cpu" else 2e-3)
