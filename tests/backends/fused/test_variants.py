"""The other ways in which the newer families' models are configured and called."""

import copy
import gc
from contextvars import copy_context

import diffusers as d
import pytest
import torch
from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache

from bench_backends import optimize
from bench_backends.backends.fused.binding import Call
from bench_backends.backends.fused.chain import Chain, PaddedGraphs
from bench_backends.backends.fused.families import qwen_image_21
from bench_backends.kernels import launching
from bench_backends.toolkit.block_graphs import BlockGraphs
from bench_backends.toolkit.fused import Kernels, once
from bench_backends.toolkit.pipelines.variants import another_prompt
from fused_checks import error, seeded, small_denoiser

WORKLOADS = ["flux3", "qwen-image-2.1", "krea2", "sd3.5-large"]
WORKLOADS += ["ltx2", "hunyuan-video-1.5", "minimax-h3"]
PROMPTS = ["a cat", "two dogs that chase a red ball across a lawn, seen from far above"]
LIMITS = {"fused": 0.02, "fused-fp8": 0.1, "fused-int8": 0.04}
LTX_2_3 = {"perturbed_attn": True, "gated_attn": True, "audio_gated_attn": True}
LTX_2_3 |= {"cross_attn_mod": True, "audio_cross_attn_mod": True, "num_layers": 2}


def steps_of(workload, generate):
    """What the denoiser gives for the image or video, and for any sound."""
    outputs = []

    def keep(model, args, kwargs, output):
        tokens = kwargs["hidden_states"].shape[1] if kwargs.get("kv_cache") else 0
        outputs.extend(each[:, -tokens:].flatten().float() for each in output)

    with workload.pipeline.transformer.register_forward_hook(keep, with_kwargs=True):
        generate()
    return torch.cat(outputs)


def calls_of(workload, prompts):
    calls, model = [], workload.pipeline.transformer
    workload.pipeline.vae.decode = lambda latents, *_, **__: [latents[:, :3]]  # to save its time
    with model.register_forward_pre_hook(lambda *call: calls.append(call[2]), with_kwargs=True):
        for prompt in prompts:
            workload.generate_sample(prompt, 0)
    return calls


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_generation_equals_eager_in_float32(build, device, name):
    batch = 1 if name == "minimax-h3" else 2
    workload = build(f"{name}-tiny", device=device, height=64, width=96, steps=2, batch=batch)
    generations = [lambda prompt=prompt: workload.generate_sample(prompt, 0) for prompt in PROMPTS]
    expected = [steps_of(workload, each) for each in generations]
    optimize(workload.pipeline, "fused", targets=["transformer"])
    for generate, each in zip(generations, expected, strict=True):
        assert 0 < error(steps_of(workload, generate), each) < 2e-5


def with_two_prompts(name, first, second):
    """One call for both. Models without a mask get the second twice."""
    if name == "qwen-image-2.1":  # the second's call would have the first's keys
        return second
    if name in ("flux3", "minimax-h3"):
        first = second
    if name == "minimax-h3":
        return {k: torch.cat([v, -v]) if k.endswith("states") else v for k, v in second.items()}
    shared = ("position_ids", "img_ids", "txt_ids")
    return {
        k: torch.cat([first[k], v]) if torch.is_tensor(v) and k not in shared else v
        for k, v in second.items()
    }


@pytest.mark.gpu
@pytest.mark.parametrize("name", WORKLOADS)
def test_at_full_width(build, name):
    gc.collect()
    options = {"height": 704, "width": 928, "steps": 2, "depth": 2, "text_encoders": False}
    options |= {"ltx2": {"frames": 25}, "hunyuan-video-1.5": {"frames": 5}}.get(name, {})
    options |= {"height": 256, "width": 352} if name == "minimax-h3" else {}
    options |= {"batch": 2} if name == "qwen-image-2.1" else {}
    workload = build(name, torch.bfloat16, "cuda", **options)
    calls, model = calls_of(workload, PROMPTS), workload.pipeline.transformer
    first, second = calls[0], calls[len(calls) // 2]
    calls = [first, *calls[len(calls) // 2 :], with_two_prompts(name, first, second)]
    other = calls_of(workload._with(seed=1), [another_prompt(PROMPTS[1])])[0]

    def output(model, call):
        tokens = call["hidden_states"].shape[1] if call.get("kv_cache") else 0
        return torch.cat([each[:, -tokens:].flatten() for each in model(**call)])

    expected = [output(model, each) for each in calls]
    for backend, limit in LIMITS.items():
        fused = optimize(copy.deepcopy(model), backend)
        errors = [error(output(fused, call), x) for call, x in zip(calls, expected, strict=True)]
        assert 0 < min(errors) <= max(errors) < limit, backend
    text = {k: v for k, v in other.items() if k.endswith("encoder_hidden_states")}
    assert error(output(model, second | text), expected[1]) > LIMITS["fused"]
    model.get_submodule("single_" * (name == "flux3") + "transformer_blocks").pop(1)
    assert error(output(model, second), expected[1]) > LIMITS["fused"]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", LIMITS)
def test_chroma_at_full_width(backend):
    with torch.device("cuda"):
        model = d.ChromaTransformer2DModel(num_layers=1, num_single_layers=2)
        model = seeded(model, "cuda").bfloat16()
        mask = torch.ones(2, 512 + 44 * 58)
        mask[0, 4:512], mask[1, 17:512] = 0, 0
        shapes = {"hidden_states": (2, 44 * 58, 64), "encoder_hidden_states": (2, 512, 4096)}
        shapes |= {"timestep": (2,), "img_ids": (44 * 58, 3), "txt_ids": (512, 3)}
        call = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    expected = model(**call, attention_mask=mask.bfloat16())[0]
    got = optimize(model, backend)(**call, attention_mask=mask.bfloat16())[0]
    assert 0 < error(got, expected) < LIMITS[backend]


def ramp(*shape):
    return torch.linspace(0.1, 0.9, torch.Size(shape).numel()).view(shape)


FROM_A_PICTURE = {"timestep": ramp(2, 4), "audio_timestep": ramp(2), "audio_sigma": ramp(2)}


@pytest.mark.parametrize(
    ("family", "config", "arguments"),
    [
        ("flux3", {}, {"image_cond_hidden_states": None, "image_cond_ids": None}),
        ("chroma", {}, {"attention_mask": None}),
        ("chroma", {}, {"attention_mask": ramp(2, 6) > 0.2}),
        ("krea2", {}, {"encoder_attention_mask": None}),
        ("krea2", {}, {"encoder_attention_mask": ramp(2, 3)}),
        ("krea2", {}, {"encoder_attention_mask": torch.tensor([[False, True, False]] * 2)}),
        ("qwen-image-2.1", {"causal_condition": False}, {}),
        ("sd3", {"qk_norm": None}, {}),
        ("sd3", {"qk_norm": "layer_norm", "dual_attention_layers": (0, 1)}, {}),
        ("sd3", {}, {"skip_layers": [1]}),
        ("sd3", {}, {"block_controlnet_hidden_states": [ramp(2, 2, 32)]}),
        ("hunyuan-video", {}, {"image_embeds": ramp(2, 1, 4)}),
        ("ltx2", {"rope_type": "interleaved"}, {"spatio_temporal_guidance_blocks": [0]}),
        ("ltx2", {}, FROM_A_PICTURE),
        ("ltx2", {}, FROM_A_PICTURE | {"use_cross_timestep": True}),
        ("ltx2", LTX_2_3, FROM_A_PICTURE | {"use_cross_timestep": True}),
        (
            "ltx2",
            {},
            {"isolate_modalities": True, "video_self_attention_mask": ramp(2, 4, 4) > 0.2},
        ),
        ("ltx2", LTX_2_3, {"spatio_temporal_guidance_blocks": [1]}),
        (
            "ltx2",
            LTX_2_3 | {"use_prompt_adaln_single": False},
            {"spatio_temporal_guidance_blocks": [0], "perturbation_mask": ramp(2)},
        ),
    ],
)
def test_another_configuration_or_call(device, family, config, arguments):
    model, call = small_denoiser(family, device=device, **config)
    arguments = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), arguments)
    expected = call(model, **arguments)
    assert 0 < error(call(optimize(model, "fused"), **arguments), expected) < 2e-5


def test_what_a_rehearsal_derives_is_not_shared_with_the_step():
    def rehearse():
        launching._requested.set({})
        return once(torch.clone, text).fill_(torch.nan)  # as if its kernel had not run

    text = torch.ones(2)
    with Kernels.step():
        copy_context().run(rehearse)
        assert once(torch.clone, text) is once(torch.clone, text)
        assert once(torch.clone, text).tolist() == [1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["wan", "hunyuan", "ltx2"])
def test_the_first_call_in_8_bits_equals_the_second(family):
    model, call = small_denoiser(family, torch.bfloat16, "cuda", depth=2)
    optimize(model, "fused-int8", cuda_graphs=False)
    assert torch.equal(call(model), call(model))


def test_flux3_follows_a_hook_that_gives_each_token_its_own_modulation(device):
    model, call = small_denoiser("flux3", device=device)
    layer = model.single_stream_modulations["image"]
    layer.register_forward_pre_hook(lambda _, args: args[0] * ramp(4, 1).to(device))
    expected = call(model)
    assert 0 < error(call(optimize(model, "fused")), expected) < 2e-5


@pytest.mark.parametrize(
    ("family", "states", "tokens"),
    [("krea2", "hidden_states", 4 + 2), ("hunyuan-video", "encoder_hidden_states", 2)],
)
def test_tokens_that_every_sample_masks_are_left_out(monkeypatch, device, family, states, tokens):
    model, call = small_denoiser(family, device=device)
    lengths, run = [], Chain.__call__

    def measured(chain, **inputs):
        lengths.append(inputs[states].shape[1])
        return run(chain, **inputs)

    monkeypatch.setattr(Chain, "__call__", measured)
    expected = call(model)
    assert 0 < error(call(optimize(model, "fused", cuda_graphs=False)), expected) < 2e-5
    assert lengths == [tokens]


def test_qwen_image_2_1_shares_its_kept_keys_and_values_with_eager(device):
    """With a reference picture between two texts."""
    eager, call = small_denoiser("qwen-image-2.1", device=device)
    fused = optimize(copy.deepcopy(eager), "fused")
    inputs = {
        "hidden_states": torch.randn(2, 8, 4, device=device),
        "encoder_hidden_states": torch.randn(2, 4, 4, device=device),
        "encoder_hidden_states_mask": torch.tensor([[1, 1, 1, 0], [1] * 4], device=device),
        "img_mask": torch.tensor([[0, 1, 0, 0, 1]] * 2, device=device).bool(),
        "img_shapes": [[(1, 2, 2)] * 2] * 2,
    }
    expected = call(eager, **inputs)
    for first, later in (fused, fused), (eager, fused), (fused, eager):
        cache = QwenImage21KVCache(2)
        assert (
            error(call(first, **inputs, kv_cache=cache, kv_cache_mode="extract"), expected) < 2e-5
        )
        got = call(later, **inputs, kv_cache=cache, kv_cache_mode="cached")
        assert 0 < error(got, expected[:, -4:]) < 2e-5


def test_qwen_image_2_1s_kept_keys_become_tensors_of_few_shapes(device, monkeypatch):
    """Without the graphs themselves, which need a GPU."""
    graphs, kept = PaddedGraphs(qwen_image_21.FAMILY.padded, ()), []

    def run(_, block, arguments):
        kept.append(arguments["layer_cache"][0].shape[1])
        return block(**arguments)

    model, call = small_denoiser("qwen-image-2.1", device=device)
    cache = {"kv_cache": QwenImage21KVCache(2)}
    expected = call(model, **cache, kv_cache_mode="extract")[:, -4:]
    optimize(model, "fused")
    monkeypatch.setattr(BlockGraphs, "run", run)
    monkeypatch.setattr(Call, "graphs", graphs)
    monkeypatch.setattr("bench_backends.backends.fused.denoiser.DeferredResidual", lambda: None)
    assert 0 < error(call(model, **cache, kv_cache_mode="cached"), expected) < 2e-5
    assert kept == [128, 128]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen-image-2.1", "krea2"])
def test_a_new_length_of_the_prompt_needs_no_new_graph(build, monkeypatch, name):
    options = {"height": 512, "width": 512, "steps": 2, "depth": 2, "text_encoders": False}
    workload = build(name, torch.bfloat16, "cuda", **options, call={"output_type": "latent"})
    expected = workload.generate_sample(PROMPTS[1], 0)[0]
    optimize(workload.pipeline, "fused", targets=["transformer"])
    with monkeypatch.context() as patch:
        patch.delattr(BlockGraphs, "_capture")
        with pytest.raises(AttributeError, match="_capture"):  # so graphs are in use
            workload.generate_sample(PROMPTS[0], 0)
    workload.generate_sample(PROMPTS[0], 0)
    monkeypatch.delattr(BlockGraphs, "_capture")
    assert 0 < error(workload.generate_sample(PROMPTS[1], 0)[0], expected) < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("name", WORKLOADS)
def test_sparse_attention_skips_work_and_is_exact_at_a_density_of_one(build, name):
    gc.collect()
    options = {"ltx2": {"frames": 177}, "hunyuan-video-1.5": {"frames": 21}}
    options |= {"minimax-h3": {"height": 448, "width": 512}}
    options = options.get(name, {"height": 1472, "width": 1472})
    workload = build(name, torch.bfloat16, "cuda", **options, depth=1, text_encoders=False, steps=2)
    model, call = workload.pipeline.transformer, calls_of(workload, PROMPTS[:1])[-1]
    expected, errors = model(**call)[0], []
    for density in 1.0, 0.1:
        options = {"density": density, "dense_steps": 0, "dense_layers": 0}
        sparse = optimize(copy.deepcopy(model), "sparse-attention+fused", **options)
        errors.append(error(sparse(**call)[0], expected))
    assert errors[0] < LIMITS["fused"]
    assert errors[1] > 1.5 * errors[0]


def test_chroma_in_its_pipeline(build, device):
    parts = build("flux-tiny", device=device).pipeline
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2}
    sizes |= {"attention_head_dim": 16, "axes_dims_rope": (4, 6, 6), "joint_attention_dim": 48}
    model = seeded(d.ChromaTransformer2DModel(**sizes, approximator_hidden_dim=16), device)
    pipeline = d.ChromaPipeline(
        parts.scheduler, parts.vae, parts.text_encoder_2, parts.tokenizer_2, model
    )
    call = {"height": 32, "width": 48, "num_inference_steps": 2, "max_sequence_length": 16}
    call |= {"prompt": PROMPTS, "output_type": "latent"}
    expected = pipeline(**call, generator=torch.manual_seed(0))[0]
    optimize(pipeline, "fused", targets=["transformer"])
    assert 0 < error(pipeline(**call, generator=torch.manual_seed(0))[0], expected) < 2e-5
