"""Pipelines as people hold them: modular, offloaded, quantised, or made for editing."""

import diffusers as d
import pytest
import torch
from accelerate import cpu_offload
from PIL import Image
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import tiny_pipelines
from bench_backends import ConfigError
from bench_backends.toolkit.pipelines.call import needed_pictures
from bench_backends.toolkit.pipelines.parts import modules_of
from bench_backends.workloads import custom, hub
from bench_backends.workloads.options import CustomOptions, HubOptions

LATENTS = {"output_type": "latent"}
VIDEO = {"height": 16, "width": 16, "call": {"max_sequence_length": 16}}


@pytest.fixture
def load(monkeypatch):
    """The workload of a user's function."""

    def make(function, dtype=torch.float32, device="cpu", **options):
        monkeypatch.setattr(custom, "_function_at", lambda source: function)
        options = CustomOptions(source="own.py:build", **{"steps": 2, **options})
        return custom.load(options, torch.device(device), dtype)

    return make


def pixels(workload):
    return workload.image(workload.generate()).tobytes()


def step_inputs(workload):
    calls, denoiser = [], getattr(workload.pipeline, workload.step)
    with denoiser.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        workload.generate()
    return [
        args[0] if args else kwargs.get("hidden_states", kwargs.get("sample"))
        for args, kwargs in calls
    ]


def test_options_reach_a_modular_pipeline(load, capfd):
    def modular(**options):
        return load(tiny_pipelines.modular_sdxl, **options)

    workload = modular(steps=3, height=16, width=32, batch=2, guidance=1.0)
    assert [tuple(latents.shape) for latents in step_inputs(workload)] == [(2, 4, 8, 16)] * 3
    assert workload.image(workload.generate_other()).size == (64, 16)
    changes = [{}, {"prompt": "a boat"}, {"guidance": 2.0}, {"call": {"negative_prompt": "fog"}}]
    assert len({pixels(modular(**change)) for change in changes}) == len(changes)
    assert pixels(workload) == pixels(workload)
    assert pixels(workload) != workload.image(workload.generate_with_seed(1)).tobytes()
    assert "it/s" not in capfd.readouterr().err
    with pytest.raises(ConfigError, match="Did you mean 'negative_prompt'"):
        modular(call={"negativ_prompt": "fog"})


def test_picture_reaches_a_modular_pipeline(load, tmp_path):
    def drawn(colour):
        Image.new("RGB", (50, 50), colour).save(tmp_path / "start.png")
        call = {"image": str(tmp_path / "start.png"), "strength": 0.5}
        return pixels(load(tiny_pipelines.modular_sdxl, height=16, width=16, call=call))

    assert drawn("red") != drawn("blue")


def test_modular_video_pipeline(load):
    def wan():
        pipeline = d.WanBlocks().init_pipeline()
        parts = tiny_pipelines.wan().components
        pipeline.update_components(**{k: v for k, v in parts.items() if v is not None})
        return pipeline

    workload = load(wan, frames=5, **VIDEO)
    assert [frame.size for frame in workload.frames(workload.generate())] == [(16, 16)] * 5


def test_modular_pipeline_from_a_folder(build, load, tmp_path):
    original = load(tiny_pipelines.modular_sdxl)
    original.pipeline.save_pretrained(str(tmp_path / "saved"))
    folder = (tmp_path / "saved").rename(tmp_path / "moved")
    targets = ["text_encoder", "text_encoder_2", "unet", "vae.decode"]
    assert hub.check(HubOptions(source=str(folder))) == targets
    assert pixels(build(str(folder), steps=2)) == pixels(original)
    with pytest.raises(ConfigError, match="Did you mean 'negative_prompt'"):
        hub.check(HubOptions(source=str(folder), call={"negativ_prompt": ""}))
    next(folder.glob("unet/*.safetensors")).unlink()
    with pytest.raises(ConfigError, match="no weights for unet; pass --weights random"):
        hub.check(HubOptions(source=str(folder)))
    random = build(str(folder), steps=2, weights="random")
    assert random.describe()["parameters"] == original.describe()["parameters"]
    assert len(set(pixels(random))) > 10


def offloaded(kind, device="cpu"):
    pipeline = tiny_pipelines.sdxl()
    if kind == "group":
        on = torch.device(device)
        pipeline.unet.enable_group_offload(on, offload_type="leaf_level")
    elif kind == "model":
        pipeline.enable_model_cpu_offload(device=device)
    else:  # as enable_sequential_cpu_offload does, whose "cpu:0" accelerate cannot run on
        for model in modules_of(pipeline).values():
            cpu_offload(model, torch.device(device))
    return pipeline


@pytest.mark.parametrize("kind", ["model", "sequential", "group"])
def test_offloading_stays_on_and_changes_no_figure(load, kind):
    plain, workload = load(tiny_pipelines.sdxl), load(lambda: offloaded(kind))
    assert workload.describe() == plain.describe()
    assert pixels(workload) == pixels(plain)
    assert workload.pipeline.unet.conv_in.weight.is_meta == (kind == "sequential")
    with pytest.raises(ConfigError, match=r"runs on cpu.*, but this run is on meta"):
        load(lambda: offloaded(kind), device="meta")


def quantised(dtype=torch.float32):
    pipeline = tiny_pipelines.sdxl().to(dtype)
    quantize_(pipeline.unet, Int8WeightOnlyConfig())
    return pipeline


def test_quantised_weights_stay_so_and_are_fingerprinted(load):
    workload = load(lambda: quantised(torch.bfloat16), torch.bfloat16)
    weight = workload.pipeline.unet.time_embedding.linear_1.weight
    before = workload.describe()["fingerprint"]
    assert len(set(pixels(workload))) > 10
    assert weight.qdata.dtype == torch.int8
    weight.qdata.neg_()
    assert workload.describe()["fingerprint"] != before


@pytest.mark.parametrize("function", [lambda: quantised(), lambda: offloaded("sequential")])
def test_model_that_cannot_be_cast_names_its_dtype(load, function):
    with pytest.raises(ConfigError, match="pass --dtype float32"):
        load(function, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_stored_in_fp8_stay_so(load, dtype):
    def function():
        pipeline = tiny_pipelines.sdxl().to(torch.bfloat16)
        pipeline.unet.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
        return pipeline

    workload = load(function, dtype, call=LATENTS)
    fingerprint = workload.describe()["fingerprint"]
    assert workload.pipeline.unet.conv_in.weight.dtype == torch.float8_e4m3fn
    assert workload.generate().images.dtype == dtype
    assert workload.describe()["fingerprint"] == fingerprint


@pytest.mark.parametrize("source", ["function", "random weights"])
def test_modules_kept_in_float32_are_those_of_from_pretrained(load, build, tmp_path, source):
    def dtypes(pipeline):
        return {
            (component, name): tensor.dtype
            for component, model in modules_of(pipeline).items()
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
        }

    tiny_pipelines.wan().save_pretrained(tmp_path)
    loaded = dtypes(d.WanPipeline.from_pretrained(tmp_path, torch_dtype=torch.bfloat16))
    if source == "function":
        workload = load(tiny_pipelines.wan, torch.bfloat16)
    else:
        workload = build(str(tmp_path), torch.bfloat16, weights="random")
    assert dtypes(workload.pipeline) == loaded
    assert set(loaded.values()) == {torch.float32, torch.bfloat16}


def test_buffer_that_is_a_shared_view_is_cast_and_compiles(load):
    def function():
        pipeline, view = tiny_pipelines.sdxl(), torch.arange(4.0).unsqueeze(0)
        for layer in (pipeline.unet.conv_in, pipeline.unet.conv_out):
            layer.register_buffer("table", view, persistent=False)
        return pipeline

    unet = load(function, torch.bfloat16).pipeline.unet
    total = torch.compile(lambda: unet.conv_in.table + unet.conv_out.table, backend="eager")()
    assert (total.dtype, total.tolist()) == (torch.bfloat16, [[0, 2, 4, 6]])
    assert unet.conv_in.table is unet.conv_out.table


def test_attribute_that_is_a_view_of_a_cast_buffer_compiles(load):
    def function():
        pipeline = tiny_pipelines.sdxl()
        pipeline.unet.register_buffer("table", torch.arange(4.0))
        pipeline.unet.half_of_it = pipeline.unet.table[2:]
        return pipeline

    unet = load(function, torch.bfloat16).pipeline.unet
    assert torch.compile(lambda: unet.half_of_it + 1, backend="eager")().tolist() == [3, 4]


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(tiny_pipelines.sdxl, torch.bfloat16), (lambda: quantised(), torch.float32)],
)
def test_pipeline_built_under_inference_mode(load, function, dtype):
    plain, workload = load(function, dtype), load(torch.inference_mode()(function), dtype)
    assert not any(weight.is_inference() for weight in workload.pipeline.unet.parameters())
    assert workload.describe() == plain.describe()
    assert pixels(workload) == pixels(plain)


def test_frames_reach_a_pipeline_and_are_not_rounded(load):
    workload = load(tiny_pipelines.wan, frames=9, batch=2, **VIDEO)
    output = workload.generate_other()
    assert [frame.size for frame in workload.frames(output)] == [(32, 16)] * 9
    assert workload.image(output).size == (64, 16)
    with pytest.raises(ConfigError, match="rounds 6 frames to 5"):
        load(tiny_pipelines.wan, frames=6, **VIDEO).generate_other()
    with pytest.raises(ConfigError, match="leave frames out"):
        load(tiny_pipelines.sdxl, frames=5)


def test_frames_reach_a_function_that_takes_them(load):
    workload = load(lambda frames=1: (torch.nn.ReLU(), torch.ones(frames)), steps=None, frames=3)
    assert workload.generate().shape == (3,)
    with pytest.raises(ConfigError, match="takes no frames"):
        load(lambda: (torch.nn.ReLU(), torch.ones(1)), steps=None, frames=3)


@pytest.mark.parametrize(
    ("kind", "channels", "tokens", "pictures"),
    [
        ("FluxKontextPipeline", 64, 16, "image"),
        ("FluxFillPipeline", 384, 8, "image and mask_image"),
        ("FluxControlPipeline", 128, 8, "control_image"),
        ("FluxKontextAutoBlocks", 64, 16, "image"),
    ],
)
def test_editing_pipeline_edits_a_seeded_picture(build, load, kind, channels, tokens, pictures):
    def editing():
        parts = build("flux-tiny").pipeline.components
        config = parts["transformer"].config
        parts["transformer"] = d.FluxTransformer2DModel.from_config(
            config, in_channels=channels, out_channels=64
        )
        parts = {name: part for name, part in parts.items() if part is not None}
        if kind.endswith("Pipeline"):
            return getattr(d, kind)(**parts)
        pipeline = getattr(d, kind)().init_pipeline()
        pipeline.update_components(**parts)
        return pipeline

    workload = load(editing, height=32, width=64, call={"max_sequence_length": 16})
    assert step_inputs(workload)[0].shape == (1, tokens, channels)
    assert workload.describe()["summary"].endswith(f"a seeded picture as {pictures}")
    assert workload.image(workload.generate_other()).size == (64, 32)


def test_video_editing_pipeline_gets_a_seeded_video(load):
    def editing():
        parts = tiny_pipelines.wan().components
        return d.WanVideoToVideoPipeline(**{k: v for k, v in parts.items() if v is not None})

    workload = load(editing, **VIDEO)
    assert len(workload.frames(workload.generate())) == 17


@pytest.mark.parametrize(
    ("kind", "pictures"),
    [
        ("QwenImageEditPipeline", ["image"]),
        ("QwenImageEditPlusPipeline", ["image"]),
        ("QwenImageEditInpaintPipeline", ["image", "mask_image"]),
        ("FluxControlInpaintPipeline", ["image", "mask_image", "control_image"]),
        ("Flux2KleinPipeline", []),
        ("QwenImagePipeline", []),
    ],
)
def test_pictures_that_a_pipeline_needs(kind, pictures):
    assert needed_pictures(getattr(d, kind)) == pictures
