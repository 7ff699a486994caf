"""Pipelines of classes that the product knows nothing about."""

import shutil

import pytest
import torch
from diffusers import HunyuanDiTPipeline
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image
from safetensors.torch import save_file

import tiny_pipelines
from bench_backends import ConfigError
from bench_backends.toolkit.pipelines.call import call_arguments
from bench_backends.workloads.hub import check
from bench_backends.workloads.options import HubOptions
from support import bench

pytestmark = pytest.mark.xdist_group("any-pipeline")

VIDEO = {"height": 16, "width": 16, "call": {"num_frames": 5, "max_sequence_length": 16}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tiny_pipelines.save_all(tmp_path_factory.mktemp("pipelines"))


def pixels(workload):
    return workload.image(workload.generate()).tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny_pipelines.BUILDERS)
def test_pipeline_runs_from_its_folder(tmp_path, saved, name):
    arguments = [
        "--workload",
        str(saved / name),
        "--device",
        "cpu",
        "--samples",
        "2",
        "--steps",
        "3",
    ]
    video = "workload = { height = 16, width = 16, call.num_frames = 5 }" * (name == "wan")
    run = bench(tmp_path, *arguments, "--backends", "dynamo:eager", config=video)
    row = run.ok("dynamo:eager")
    assert set(row["targets"]) - {"unet", "transformer"} == {"vae.decode"}
    for target in row["targets"].values():  # each call, from two prompts
        assert (target["compiled"], target["inputs_checked"]) == (
            True,
            2 * target["calls_per_generation"],
        )
    assert Image.open(run.out / row["image"]).size == (64 if name == "wan" else 16, 16)
    assert ("a seeded picture as image" in run.stdout) == (name == "img2img")


@pytest.mark.parametrize("name", tiny_pipelines.BUILDERS)
@pytest.mark.slow
def test_random_weights_need_only_the_configuration(tmp_path, saved, build, name):
    without = shutil.ignore_patterns("*.safetensors", "tokenizer.json")
    folder = str(shutil.copytree(saved / name, tmp_path / name, ignore=without))
    options = {"weights": "random", "steps": 2, **(VIDEO if name == "wan" else {})}
    first, again, other = (build(folder, seed=seed, **options) for seed in (0, 0, 1))
    assert first.describe()["fingerprint"] == again.describe()["fingerprint"]
    assert first.describe()["fingerprint"] != other.describe()["fingerprint"]
    assert first.describe()["parameters"] == build(str(saved / name)).describe()["parameters"]
    assert ("byte tokenizer" in first.describe()["summary"]) == (name != "dit")
    assert pixels(first) == pixels(again)
    assert len(set(pixels(first))) > 10


def test_any_argument_of_the_call_and_prompts_in_any_script(saved, build):
    def drawn(**options):
        return pixels(build(str(saved / "sdxl"), steps=2, **options))

    changed = [
        drawn(call={"negative_prompt": "雾"}),
        drawn(prompt="منارة"),
        drawn(prompt="маяк 🌊"),
    ]
    assert len({drawn(), *changed}) == 4


def test_own_picture_is_used_at_the_size_asked_for(tmp_path, saved, build):
    def drawn(colour):
        Image.new("RGB", (50, 50), colour).save(tmp_path / "start.png")
        call = {"image": str(tmp_path / "start.png"), "strength": 0.5}
        workload = build(str(saved / "img2img"), steps=2, height=16, width=32, call=call)
        workload.generate_other()
        return workload.image(workload.generate())

    assert drawn("red").size == (32, 16)
    assert drawn("red").tobytes() != drawn("blue").tobytes()


@pytest.mark.parametrize("form", ["safetensors", "dict.pt", "a file for each"])
def test_embeddings_give_the_prompts_image_without_text_encoders(tmp_path, build, form):
    whole = build("flux-tiny", batch=2)
    text, pooled, _ = whole.pipeline.encode_prompt(whole.options.prompt, max_sequence_length=16)
    tensors = {"prompt_embeds": text, "pooled_prompt_embeds": pooled}
    source = str(tmp_path / f"e.{form}")
    if form == "a file for each":
        source = {name: str(tmp_path / f"{name}.pt") for name in tensors}
        for name, path in source.items():
            torch.save(tensors[name], path)
    else:
        (save_file if form == "safetensors" else torch.save)(tensors, source)
    workload = build("flux-tiny", batch=2, embeddings=source)
    assert set(workload.describe()["parameters"]) == {"transformer", "vae"}
    assert pixels(workload) == pixels(whole)
    assert not torch.equal(workload.arguments(other=True)["prompt_embeds"][:1], text)


def test_text_encoders_of_a_folder_are_never_opened_beside_embeddings(tmp_path, saved, build):
    folder = shutil.copytree(saved / "img2img", tmp_path / "model")
    (folder / "text_encoder/model.safetensors").write_text("damaged")
    names = ("prompt_embeds", "negative_prompt_embeds")
    torch.save({name: torch.randn(1, 5, 16) for name in names}, tmp_path / "e.pt")
    workload = build(str(folder), steps=2, embeddings=str(tmp_path / "e.pt"))
    assert workload.image(workload.generate()).size == (16, 16)


class Payload:
    def __reduce__(self):
        return print, ("unpickled",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (Payload(), "more than tensors"),
        ([1, 2], "must hold a tensor"),
        ({"prompt_embed": torch.ones(1, 2)}, "Did you mean 'prompt_embeds'"),
        (torch.ones(3, 2), "holds 3 prompts, and batch is 1"),
    ],
)
def test_unfit_embeddings(tmp_path, saved, capsys, content, message):
    torch.save(content, tmp_path / "e.pt")
    with pytest.raises(ConfigError, match=message):
        check(HubOptions(source=str(saved / "sdxl"), embeddings=str(tmp_path / "e.pt")))
    assert "unpickled" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"call": {"negativ_prompt": ""}}, "Did you mean 'negative_prompt'"),
        ({"call": {"num_inference_steps": 3}}, "set workload.steps"),
        ({"call": {"image": "absent.png"}}, "cannot open 'absent.png'"),
        ({"lora": "./absent"}, "nothing at ./absent"),
    ],
)
def test_mistake_is_found_before_the_run(saved, options, message):
    with pytest.raises(ValueError, match=message):
        check(HubOptions(source=str(saved / "img2img"), **options))


def test_lora_changes_the_image_alike_whether_fused_or_not(tmp_path, build):
    pipeline = build("flux-tiny").pipeline
    adapter = LoraConfig(
        r=2, lora_alpha=2, target_modules=["to_q", "to_v"], init_lora_weights=False
    )
    pipeline.transformer.add_adapter(adapter)
    layers = {name: 4 * w for name, w in get_peft_model_state_dict(pipeline.transformer).items()}
    pipeline.save_lora_weights(tmp_path, transformer_lora_layers=layers)

    def latents(**options):
        workload = build("flux-tiny", call={"output_type": "latent"}, **options)
        has_adapter = any("lora" in name for name in workload.pipeline.transformer.state_dict())
        assert has_adapter == ("lora" in options and "fuse_lora" not in options)
        return workload.generate().images

    lora = {"lora": str(tmp_path), "lora_scale": 0.5}
    unfused = latents(**lora)
    torch.testing.assert_close(latents(**lora, fuse_lora=True), unfused, atol=1e-4, rtol=1e-4)
    assert (latents() - unfused).abs().max() > 0.01
    assert (latents(lora=str(tmp_path)) - unfused).abs().max() > 0.01


def test_quoted_boolean_reaches_the_call_as_a_boolean():
    options = HubOptions(source="any", call={"use_resolution_binning": "false", "eta": "0.5"})
    arguments = call_arguments(options, HunyuanDiTPipeline)
    assert (arguments["use_resolution_binning"], arguments["eta"]) == (False, 0.5)
