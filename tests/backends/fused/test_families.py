"""Each family in its own pipeline, against diffusers' own code."""

import copy
import gc

import diffusers as d
import pytest
import torch
from PIL import Image

import tiny_pipelines
from bench_backends import optimize
from bench_backends.backends.fused import chain, denoiser
from bench_backends.backends.fused.families import image_vae, krea2, qwen_image, z_image
from bench_backends.toolkit.block_graphs import BlockGraphs
from bench_backends.toolkit.quantised import QuantisedWeight
from fused_checks import assert_fuses, error, flux_latents, seeded, small_denoiser

PROMPTS = ["a cat", "two dogs that chase a red ball across a lawn, seen from far above"]
GUIDED = {
    "wan": {"guidance_scale": 4.0, "negative_prompt": ["blur"] * 2, "num_frames": 5},
    "qwen-image": {"true_cfg_scale": 4.0, "negative_prompt": ["blur"] * 2},
    "flux2-klein": {"guidance_scale": 4.0},
    "z-image": {"guidance_scale": 4.0, "negative_prompt": ["blur"] * 2},
}
LIMITS = {"fused": 0.04, "fused-fp8": 0.2, "fused-int8": 0.07}
"""Of whole generations in bfloat16, against eager's. Guidance multiplies a step's error."""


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
    freed = [name for name, weight in weights.items() if isinstance(weight, QuantisedWeight)]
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


@pytest.mark.gpu
@pytest.mark.parametrize("backend", LIMITS)
@pytest.mark.parametrize(
    ("family", "width", "guidance"),
    [("qwen-image", 3584, {"true_cfg_scale": 1.0}), ("z-image", 2560, {"guidance_scale": 0.0})],
)
def test_a_new_length_of_the_prompt_needs_no_new_graph(
    build, monkeypatch, backend, family, width, guidance
):
    workload = build(family, torch.bfloat16, "cuda", depth=2, text_encoders=False)
    pipeline, texts = workload.pipeline, torch.randn(1, 100, width).to("cuda", torch.bfloat16)

    def generate(length):
        call = {"num_inference_steps": 2, "output_type": "latent", **guidance}
        text = [texts[0, :length]] if family == "z-image" else texts[:, :length]
        return pipeline(prompt_embeds=text, **call, generator=torch.manual_seed(0))[0]

    expected = {length: generate(length) for length in (100, 7, 33)}
    optimize(pipeline, backend, targets=["transformer"])
    generate(50)
    monkeypatch.delattr(BlockGraphs, "_capture")
    with torch.profiler.profile() as profile:
        for length, each in expected.items():
            assert 0 < error(generate(length), each) < LIMITS[backend]
    assert {"_attention", "_fp8_attention"} & {event.key for event in profile.key_averages()}


@pytest.mark.parametrize(
    ("family", "name"), [(qwen_image, "qwen-image"), (z_image, "z-image"), (krea2, "krea2")]
)
def test_padding_a_blocks_tokens_changes_nothing(device, monkeypatch, family, name):
    """Without the graphs themselves, which need a GPU."""
    lengths, [handed_on] = set(), family.FAMILY.chains.values()
    graphs = chain.PaddedGraphs(family.FAMILY.padded, handed_on)

    def run(_, block, arguments):
        lengths.add(arguments[handed_on[0]].shape[1])
        return block(**arguments)

    monkeypatch.setattr(BlockGraphs, "run", run)
    monkeypatch.setattr(denoiser, "ChainRunner", lambda _: chain.ChainRunner(graphs))
    model, call = small_denoiser(name, device=device)
    more = {}
    if family is z_image:  # of two lengths
        more = {
            "x": [torch.randn(4, 1, 2, 2, device=device)] * 2,
            "t": torch.ones(2, device=device),
        }
        more["cap_feats"] = [torch.randn(length, 4, device=device) for length in (3, 40)]
    expected = call(model, **more)
    assert 0 < error(call(optimize(model, "fused"), **more), expected) < 2e-5
    assert lengths == {128}


WAN = {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 32, "num_layers": 2}


@pytest.mark.parametrize("family", ["image", "wan"])
def test_a_decoders_wide_attention(build, device, monkeypatch, family):
    calls, attend = [], image_vae.wide_attention
    monkeypatch.setattr(image_vae, "_WIDEST_USUAL_HEAD", 0)
    monkeypatch.setattr(image_vae, "_FEWEST_KEYS", 0)
    monkeypatch.setattr(image_vae, "_KEY_ALIGNMENT", 1)
    monkeypatch.setattr(image_vae, "wide_attention", lambda *x: calls.append(x) or attend(*x))
    pipeline = build("flux-tiny", device=device, depth=1).pipeline
    vae = tiny_pipelines.vae(latent_channels=16) if family == "image" else VIDEO_VAES[family]()
    pipeline.vae = seeded(vae, device).half()
    latents = torch.randn(1, 16, *[1] * (family == "wan"), 2, 2).to(device, torch.half)
    expected = pipeline.vae.decode(latents).sample
    optimize(pipeline, "fused", targets=["vae.decode"])
    assert error(pipeline.vae.decode(latents).sample, expected) < 0.01
    assert calls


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
@pytest.mark.slow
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


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "frames"), [(d.AutoencoderKLWan, 4), (d.AutoencoderKLQwenImage, 1)]
)
def test_video_decoder_at_full_width(kind, frames):
    vae, latents = seeded(kind(), "cuda"), torch.randn(2, 16, frames, 9, 21, device="cuda")
    exact = vae.decode(latents).sample
    eagers = error(vae.bfloat16().decode(latents.bfloat16()).sample, exact)
    pipeline = d.WanPipeline(None, None, None, None, d.WanTransformer3DModel(**WAN).cuda())
    pipeline.vae = vae
    optimize(pipeline, "fused", targets=["vae.decode"])
    with torch.profiler.profile() as profile:
        assert error(vae.decode(latents.bfloat16()).sample, exact) < 1.1 * eagers
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    assert ("_causal_conv" in {event.key for event in profile.key_averages()}) == is_hopper


@pytest.mark.parametrize("is_stock", [True, False])
def test_an_image_encoder_is_fused_if_it_is_as_diffusers_builds_it(build, device, is_stock):
    pipeline = build("flux-tiny", device=device, depth=1).pipeline
    vae = pipeline.vae = seeded(tiny_pipelines.vae(latent_channels=16), device)
    if not is_stock:
        vae.encoder.conv_norm_out.register_forward_hook(lambda *call: -call[2])
    picture = torch.randn(2, 3, 10, 7, device=device)
    expected = vae.encode(picture).latent_dist.parameters
    optimize(pipeline, "fused", targets=["vae.decode"])
    off = error(vae.encode(picture).latent_dist.parameters, expected)
    assert 0 < off < (2e-5 if device == "cpu" else 3e-3) if is_stock else off == 0
    assert "forward" in vars(vae.decoder)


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
