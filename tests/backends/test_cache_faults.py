"""Pipelines on which diffusers' caches, left to themselves, give a wrong picture or crash."""

import copy

import diffusers
import pytest
import torch

from bench_backends import Unsupported, optimize
from bench_backends.testing import check_changes
from cache_checks import BOLD_OPTIONS, SMALL, computed_calls, distance, draw
from tiny_pipelines import small_flux, small_flux_inputs

pytestmark = pytest.mark.filterwarnings("error::FutureWarning:(diffusers|bench_backends)")

ANY_RATIOS = {"cache:magcache": {"mag_ratios": [1.0]}}


class Loop(diffusers.DiffusionPipeline):
    """It names no contexts, and its inputs stand still, so a right cache changes no output."""

    def __init__(self, transformer, scheduler=None):
        super().__init__()
        scheduler = scheduler or diffusers.FlowMatchEulerDiscreteScheduler()
        self.register_modules(transformer=transformer.eval(), scheduler=scheduler)

    def __call__(self, *branches, first=0):
        self.scheduler.set_timesteps(8)
        self.scheduler.set_begin_index(first)
        for timestep in self.scheduler.timesteps[first:]:
            outputs = [self.transformer(**inputs | {"return_dict": False}) for inputs in branches]
            self.scheduler.step(outputs[0][0], timestep, outputs[0][0])
        return [tensor for output in outputs for tensor in output]


def assert_right(pipeline, cache, layer, *branches, first=0, **options):
    expected = pipeline(*branches, first=first)
    optimize(pipeline, cache, **BOLD_OPTIONS[cache] | ANY_RATIOS.get(cache, {}) | options)
    computed = computed_calls(pipeline.transformer, layer)
    got = pipeline(*branches, first=first)
    assert not all(computed)
    assert max(distance(*pair) for pair in zip(got, expected, strict=True)) < 1e-4


def flux(kind=diffusers.FluxTransformer2DModel):
    model = kind.from_config(small_flux(num_layers=2)[0].config)
    for name, bias in model.named_parameters():
        if "block" in name and "norm" in name and name.endswith("linear.bias"):
            bias.normal_(std=1.5)  # open gates, as in a trained model
    return model


def residuals(model, scale):
    return [scale * torch.randn_like(model.x_embedder(small_flux_inputs()["hidden_states"]))]


class Steered(diffusers.FluxTransformer2DModel):
    """A ControlNet's residuals, under a name that nobody has listed."""

    def forward(self, hints=None, **inputs):
        return super().forward(**inputs, controlnet_block_samples=hints)


@pytest.mark.parametrize("cache", ["cache:first-block", "cache:magcache"])
@pytest.mark.parametrize("scale", [0, 1])  # 0 is that of a ControlNet that sets in later
@pytest.mark.parametrize(
    ("kind", "argument", "words"),
    [
        (diffusers.FluxTransformer2DModel, "controlnet_block_samples", "twice in a skipped step"),
        (Steered, "hints", "a skipped step's output 0 is .* off"),
    ],
)
def test_residuals_between_blocks_are_refused_also_in_a_later_pipeline(
    cache, scale, kind, argument, words
):
    plain, inputs = Loop(flux(kind)), small_flux_inputs()
    optimize(plain, cache, **ANY_RATIOS.get(cache, {}))
    expected = plain(inputs)
    with pytest.raises(Unsupported, match=f"{cache} .*{words}.*cache:extrapolate"):
        Loop(plain.transformer)(inputs | {argument: residuals(plain.transformer, scale)})
    assert torch.equal(plain(inputs)[0], expected[0])


@pytest.mark.parametrize("cache", ["cache:taylorseer", "cache:pyramid-attention"])
def test_other_caches_keep_a_controlnets_strength(cache):
    model = flux()
    inputs = small_flux_inputs() | {"controlnet_block_samples": residuals(model, 1)}
    assert_right(Loop(model), cache, model.transformer_blocks[1].attn.to_q, inputs)


@pytest.mark.parametrize("cache", sorted(BOLD_OPTIONS.keys() - {"cache:seacache"}))
@pytest.mark.parametrize("first", [0, 3])
def test_each_prompt_has_its_own_state_where_the_pipeline_names_none(cache, first):
    model, positive = flux(), small_flux_inputs()
    negative = positive | {"encoder_hidden_states": -5 * positive["encoder_hidden_states"]}
    negative["pooled_projections"] = -5 * positive["pooled_projections"]
    layer = model.transformer_blocks[1].attn.to_q
    assert_right(Loop(model), cache, layer, positive, negative, first=first)


def test_fastercache_can_skip_one_half_of_a_batch():
    model = diffusers.LatteTransformer3DModel(
        2, 8, 4, 4, 2, cross_attention_dim=16, sample_size=8, patch_size=2, caption_channels=8,
        norm_type="ada_norm_single", norm_elementwise_affine=False, video_length=2,
    )  # fmt: skip
    inputs = {
        "hidden_states": torch.randn(2, 4, 2, 8, 8),
        "encoder_hidden_states": torch.randn(2, 3, 8),
        "timestep": torch.ones(2),
    }
    options = {"is_guidance_distilled": False, "alpha_low_frequency": 1, "alpha_high_frequency": 1}
    layer = model.transformer_blocks[1].attn1.to_q
    assert_right(Loop(model), "cache:fastercache", layer, inputs, **options)


def ltx2():
    model = diffusers.LTX2VideoTransformer3DModel(
        in_channels=4, out_channels=4, num_attention_heads=2, attention_head_dim=16,
        cross_attention_dim=32, audio_in_channels=4, audio_out_channels=4,
        audio_num_attention_heads=2, audio_attention_head_dim=8, audio_cross_attention_dim=16,
        num_layers=2, caption_channels=16, rope_type="split",
    )  # fmt: skip
    inputs = {
        "hidden_states": torch.randn(1, 8, 4),
        "audio_hidden_states": torch.randn(1, 3, 4),
        "encoder_hidden_states": torch.randn(1, 5, 16),
        "audio_encoder_hidden_states": torch.randn(1, 5, 16),
        "timestep": torch.ones(1),
    }
    return model, inputs | {"num_frames": 2, "height": 2, "width": 2, "audio_num_frames": 3}


def test_lite_taylorseer_keeps_the_sound_of_a_video():
    model, inputs = ltx2()
    assert_right(Loop(model), "cache:taylorseer", model.transformer_blocks[1].ff, inputs)


def test_options_that_would_spoil_only_the_sound_are_refused():
    model, inputs = ltx2()
    layers = {"cache_identifiers": ["proj_out"], "skip_predict_identifiers": [r".*blocks\.\d"]}
    with pytest.raises(Unsupported, match=r"output 1 is .* off"):
        optimize(Loop(model), "cache:taylorseer", **layers)(inputs)


def test_lite_taylorseer_is_refused_without_a_projection():
    model = flux()
    model.head = model._modules.pop("proj_out")
    with pytest.raises(Unsupported, match="needs a layer proj_out"):
        optimize(Loop(model), "cache:taylorseer", use_lite_mode=True)


LATE_STEPS_CHANGE = {"mag_ratios": [1.0] * 6 + [0.5] * 2, "retention_ratio": 0}


def test_magcache_reads_its_ratios_at_the_schedules_step_in_img2img():
    model = flux()
    computed = computed_calls(model, model.transformer_blocks[1].ff)
    optimize(Loop(model), "cache:magcache", **LATE_STEPS_CHANGE)(small_flux_inputs(), first=4)
    assert computed == [True, False, True, True]


def test_magcache_reads_its_ratios_at_the_schedules_step_for_a_second_transformer(build):
    workload = build("wan-tiny", **SMALL)
    workload.pipeline.register_to_config(boundary_ratio=0.999)
    optimize(workload.pipeline, "cache:magcache", **LATE_STEPS_CHANGE, max_skip_steps=8)
    second = workload.pipeline.transformer_2
    computed = computed_calls(second, second.blocks[1].ffn)
    draw(workload, guidance_scale=1.0, guidance_scale_2=1.0)
    assert computed == [True, False, False, False, False, True, True]


@pytest.mark.parametrize("cache", BOLD_OPTIONS)
def test_offloading_changes_nothing(build, cache):
    plain = build("wan-tiny", **SMALL | {"steps": 4})
    offloaded = copy.deepcopy(plain)
    offloaded.pipeline.enable_model_cpu_offload(device="cpu")
    for workload in (plain, offloaded):
        optimize(workload.pipeline, cache, **BOLD_OPTIONS[cache] | ANY_RATIOS.get(cache, {}))
    expected = draw(plain)
    assert all(torch.equal(draw(offloaded), expected) for _ in range(2))


@pytest.mark.parametrize(
    ("cache", "options"),
    [
        ("cache:taylorseer", {"cache_interval": 1}),
        ("cache:magcache", {"mag_ratios": [0.5]}),
        ("cache:magcache", {"mag_ratios": [1.0], "max_skip_steps": 0}),
        ("cache:pyramid-attention", {"spatial_attention_block_skip_range": 1}),
        ("cache:fastercache", {"spatial_attention_block_identifiers": ["nowhere"]}),
    ],
)
def test_options_that_can_skip_nothing_are_refused(cache, options):
    with pytest.raises(Unsupported, match=r"can skip nothing.*cache:extrapolate"):
        optimize(Loop(flux()), cache, **options)(small_flux_inputs())


def test_a_model_with_no_layer_to_skip_is_refused_and_left_as_it_was(build):
    workload = build("wan-tiny", **SMALL)
    expected = draw(workload)
    with pytest.raises(Unsupported, match="its options match no layer"):
        optimize(workload.pipeline, "cache:taylorseer")
    assert not workload.pipeline.transformer.is_cache_enabled
    assert torch.equal(draw(workload), expected)


def test_each_kind_of_call_is_tried_once_whatever_its_size(build):
    workload, calls = build("flux-tiny", **SMALL), []
    optimize(workload.pipeline, "cache:first-block")
    workload.pipeline.transformer.x_embedder.register_forward_hook(lambda *_: calls.append(1))
    draw(workload, num_inference_steps=1)
    assert len(calls) == 3
    draw(workload, num_inference_steps=1, height=64)
    assert len(calls) == 4


def test_diffusers_own_switches_still_work_afterwards(build):
    ours, theirs = build("flux-tiny", **SMALL), build("flux-tiny", **SMALL)
    optimize(ours.pipeline, "cache:magcache", threshold=0.6)
    ours.pipeline.transformer.disable_cache()
    assert torch.equal(draw(ours), draw(theirs))
    for workload in (ours, theirs):
        workload.pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(0.6))
    assert torch.equal(draw(ours), draw(theirs))


def test_check_changes_takes_a_cache():
    results = check_changes("cache:first-block")
    assert {results[change] for change in ("a hook", "a LoRA", "load_state_dict")} == {"followed"}
