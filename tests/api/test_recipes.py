"""What `optimize` holds a pipeline to, given a recipe."""

import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from peft import LoraConfig

import tiny_pipelines
from bench_backends import ConfigError, Run, Unsupported, compare, optimize
from bench_backends.core.models.outline import outline_of
from bench_backends.core.results.repeat import repeat_config
from bench_backends.core.tuning.recipe import _tuned_on
from support import PLANTED, ROOT, planted_environment

SMALL = {"height": 32, "width": 32}
CACHE = "run.backends = ['cache:taylorseer']\n"
IDLE = "run.backends = ['idle-cache']\n"


@pytest.fixture(autouse=True)
def _in_a_folder(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(PLANTED)
    monkeypatch.chdir(tmp_path)


def apply(pipeline, text):
    Path("recipe.toml").write_text(text)
    return optimize(pipeline, recipe="recipe.toml")


def tuned_on(model, **more):
    """That table of a recipe."""
    return repeat_config(Run(results=[], config={"tuned_on": outline_of(model) | more}))


def draw(pipeline, **call):
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(prompt="a", output_type="latent", **call)


def test_another_architecture_is_refused_with_the_way_out(build):
    text = CACHE + tuned_on(build("flux-tiny", depth=1).pipeline.transformer)
    for name, words in (("flux-tiny", "num_layers = 2, not 1"), ("wan-tiny", "is a WanTransf")):
        with pytest.raises(Unsupported, match=rf"{words}.*optimize\(pipe, 'cache:taylorseer'\)"):
            apply(build(name).pipeline, text)


def test_a_plain_module_is_told_by_its_class_and_size():
    text = "run.backends = ['honest']\n" + tuned_on(torch.nn.Linear(2, 2))
    assert apply(torch.nn.Linear(2, 2), text)(torch.ones(2)).shape == (2,)
    with pytest.raises(Unsupported, match="has parameters = 9, not 6"):
        apply(torch.nn.Linear(2, 3), text)


@pytest.mark.parametrize("name", ["width", "d_model", "hidden_channels", "model_channels"])
def test_a_width_is_told_by_its_usual_names(name):
    narrow, wide = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    narrow.config, wide.config = ({"depth": 1, name: size} for size in (8, 512))
    with pytest.raises(Unsupported, match=f"has {name} = 512, not 8"):
        apply(wide, "run.backends = ['honest']\n" + tuned_on(narrow))


def test_a_fine_tune_with_a_lora_takes_it_in_img2img_at_any_steps(build):
    tuned = build("flux-tiny", **SMALL).pipeline.transformer
    other = build("flux-tiny", seed=1, **SMALL).pipeline
    other.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_q"]))
    pipeline = diffusers.FluxImg2ImgPipeline(**other.components)
    apply(pipeline, "run.backends = ['honest']\nworkload.steps = 9\n" + tuned_on(tuned))
    call = {"image": torch.rand(1, 3, 32, 32), "max_sequence_length": 16, **SMALL}
    assert draw(pipeline, num_inference_steps=4, strength=0.5, **call).images.isfinite().all()


@pytest.mark.parametrize(
    ("call", "runs"),
    [
        ({"num_inference_steps": 4}, None),
        ({"sigmas": [1, 0.7, 0.5, 0.2]}, None),
        ({"num_inference_steps": 8, "strength": 0.5}, None),
        ({"num_inference_steps": 3}, "3"),
        ({}, "28"),
        ({"num_inference_steps": 4, "sigmas": [1, 0.5]}, "2"),
        ({"num_inference_steps": 4, "strength": 0.5}, "2 of 4"),
    ],
)
def test_a_cache_refuses_other_steps_before_the_first_one(build, call, runs):
    pipeline = apply(build("flux-tiny", **SMALL).pipeline, CACHE + "tuned_on.steps = 4")
    if "strength" in call:  # it shares the denoiser
        pipeline = diffusers.FluxImg2ImgPipeline(**pipeline.components)
        call = call | {"image": torch.rand(1, 3, 32, 32)}
    steps = []
    call = call | SMALL | {"max_sequence_length": 16}
    call["callback_on_step_end"] = lambda _, step, __, tensors: steps.append(step) or tensors
    if runs:
        with pytest.raises(Unsupported, match=f"tuned at 4 steps; this generation runs {runs}. "):
            draw(pipeline, **call)
    else:
        draw(pipeline, **call)
    assert len(steps) == (0 if runs else 4)


@pytest.mark.parametrize(
    ("config", "call", "words"),
    [
        ({"use_karras_sigmas": True}, {}, "use_karras_sigmas"),
        ({"timestep_spacing": "trailing"}, {}, "timestep_spacing=trailing"),
        ({"beta_end": 0.012, "steps_offset": 1}, {}, r"beta_end=0.012\. "),
        ({}, {"num_inference_steps": 4, "strength": 0.5}, "the end of 4 steps"),
    ],
)
def test_a_cache_refuses_another_scheduler(config, call, words):
    text = IDLE + "tuned_on = { steps = 2, scheduler = 'EulerDiscreteScheduler' }"
    pipeline = apply(tiny_pipelines.img2img(), text)
    usual = {"image": torch.rand(1, 3, 16, 16), "num_inference_steps": 2, "strength": 1}
    with pytest.raises(Unsupported, match="tuned with EulerDiscreteScheduler; this generation has"):
        draw(pipeline, **usual)
    pipeline.scheduler = diffusers.EulerDiscreteScheduler()
    draw(pipeline, **usual)
    pipeline.scheduler = diffusers.EulerDiscreteScheduler(**config)
    with pytest.raises(Unsupported, match=f"has EulerDiscreteScheduler, {words}"):
        draw(pipeline, **usual | call)


def test_a_scheduler_that_passes_its_settings_to_its_parent_is_held_to_them():
    class Mine(diffusers.EulerDiscreteScheduler):
        def __init__(self, **settings):
            super().__init__(**settings)

    pipeline = apply(tiny_pipelines.sdxl(), IDLE + "tuned_on = { steps = 2, scheduler = 'Mine' }")
    call = {"num_inference_steps": 2, "height": 16, "width": 16}
    pipeline.scheduler = Mine()
    draw(pipeline, **call)
    pipeline.scheduler = Mine(use_karras_sigmas=True)
    with pytest.raises(Unsupported, match="has Mine, use_karras_sigmas"):
        draw(pipeline, **call)


def test_a_cache_refuses_another_shift(build):
    text = IDLE + "tuned_on = { steps = 2, scheduler = 'FlowMatchEulerDiscreteScheduler, shift=3' }"
    pipeline = apply(build("flux-tiny", **SMALL).pipeline, text)
    call = {"num_inference_steps": 2, "max_sequence_length": 16, **SMALL}
    for shift in (3, 3.0):
        pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
        draw(pipeline, **call)
    pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    with pytest.raises(Unsupported, match=r"shift=3; this generation has \w+, shift=5"):
        draw(pipeline, **call)


def test_a_modular_pipeline_is_held_to_the_steps():
    pipeline = apply(tiny_pipelines.modular_sdxl(), IDLE + "tuned_on.steps = 2")
    size = {"height": 16, "width": 16}
    draw(pipeline, num_inference_steps=2, **size)
    with pytest.raises(Unsupported, match="this generation runs 50"):
        draw(pipeline, **size)
    with pytest.raises(Unsupported, match="this generation runs 1 of 2"):
        draw(pipeline, num_inference_steps=2, strength=0.5, image=torch.rand(1, 3, 16, 16), **size)


@pytest.mark.parametrize(("text", "steps"), [("workload.steps = 4", 4), ("", 50)])
def test_without_the_steps_that_ran_those_that_were_asked_for_count(text, steps):
    pipeline = apply(tiny_pipelines.img2img(), f"{IDLE}run.workload = 'm.py:build'\n{text}")
    call = {"image": torch.rand(1, 3, 16, 16)}
    draw(pipeline, num_inference_steps=steps, strength=1.5 / steps, **call)
    with pytest.raises(Unsupported, match=f"tuned at {steps} steps"):
        draw(pipeline, num_inference_steps=3, **call)


@pytest.mark.parametrize("workload", ["qwen-image", "flux-dev", "black-forest-labs/FLUX.1-dev"])
def test_a_workloads_name_tells_the_architecture(build, workload):
    with pytest.raises(Unsupported, match="another architecture"):
        apply(build("flux-tiny").pipeline, f"{CACHE}run.workload = '{workload}'")


@pytest.mark.parametrize("name", ["flux-tiny", "sdxl-tiny", "wan-tiny"])
def test_a_named_model_takes_its_own_recipe(build, name):
    text = f"run.backends = ['honest']\nrun.workload = '{name}'\nworkload.depth = 1"
    assert apply(pipeline := build(name, depth=1).pipeline, text) is pipeline


def test_a_recipe_of_release_0_2_holds_its_model_and_steps(build):
    file = shutil.copy(ROOT / "tests/fixtures/recipe-0.2.0.toml", "old.toml")
    pipeline, call = build("flux-tiny", **SMALL).pipeline, SMALL | {"max_sequence_length": 16}
    pipeline.transformer.save_config("flux/transformer")
    for other in (build("flux-tiny", depth=1), build("wan-tiny")):
        with pytest.raises(Unsupported, match="another architecture, a FluxTransformer2DModel"):
            optimize(other.pipeline, recipe=file)
    optimize(pipeline, recipe=file)
    assert pipeline.transformer.is_cache_enabled
    draw(pipeline, num_inference_steps=12, **call)
    with pytest.raises(Unsupported, match="tuned at 12 steps; this generation runs 4"):
        draw(pipeline, num_inference_steps=4, **call)


@pytest.mark.parametrize(
    ("table", "key"),
    [
        ("[backends.tardy]\noptions.gain = 3", "backends.tardy"),
        ("[backends.'fine+tardy']", "backends.fine\\+tardy"),
        ("[sweep]\nseed = [1, 2]", "sweep"),
    ],
)
def test_a_table_that_nothing_uses_is_an_error(table, key):
    used = "run.backends = ['fine+swift']\n[backends.swift]\n[backends.'swift+fine']\n"
    with pytest.raises(ConfigError, match=f"line 4: .*{key}.*nothing uses this table"):
        apply(torch.nn.Linear(2, 2), used + table)


@pytest.mark.slow
def test_a_worker_stores_what_a_recipe_needs(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", planted_environment()["PYTHONPATH"] + f":{ROOT / 'tests'}")
    options = {"steps": 10, "call": {"strength": 0.6}}
    run = compare(
        "idle-cache", "tiny_pipelines:img2img", workload_options=options, device="cpu", samples=2
    )
    table = _tuned_on(run["idle-cache"])
    steps = {"steps": 6, "scheduler": "DDIMScheduler, the end of 10 steps"}
    assert table == outline_of(tiny_pipelines.img2img().unet) | steps
    assert (table["model"], table["sizes"]["block_out_channels"]) == (
        "UNet2DConditionModel",
        [8, 16],
    )
    Path("recipe.toml").write_text(
        repeat_config(Run(results=[], config=run.config | {"tuned_on": table}))
    )
    again = compare(config="recipe.toml", dry_run=True)
    assert [row.id for row in again] == [row.id for row in run]
