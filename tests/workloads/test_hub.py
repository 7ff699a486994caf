import json
from types import SimpleNamespace

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

from bench_backends import ConfigError
from bench_backends.toolkit.pipelines.model_files import hub_problem
from bench_backends.workloads.hub import check
from bench_backends.workloads.options import HubOptions


@pytest.fixture
def folder(tmp_path):
    unet = UNet2DModel(
        sample_size=8,
        block_out_channels=(32,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
    )
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(tmp_path / "my model")
    return tmp_path / "my model"


def test_pipeline_from_a_folder(build, folder):
    assert check(HubOptions(source=str(folder))) == ["unet"]
    workload = build(str(folder), steps=2, batch=3)
    assert workload.step == "unet"
    assert workload.image(workload.generate()).size == (24, 8)


def test_pipeline_with_all_its_files_at_the_top(build, folder):
    expected = build(str(folder)).describe()
    for file in list(folder.glob("*/*")):
        file.rename(folder / file.name)
        if not any(file.parent.iterdir()):
            file.parent.rmdir()
    assert check(HubOptions(source=str(folder))) == ["unet"]
    assert build(str(folder)).describe() == expected
    assert build(str(folder), weights="random").describe()["parameters"] == expected["parameters"]


def test_option_that_the_pipeline_does_not_take_is_an_error(folder):
    with pytest.raises(ConfigError, match="takes no height"):
        check(HubOptions(source=str(folder), height=64))


def test_size_that_the_pipeline_would_round_is_an_error(build):
    workload = build("flux-tiny", text_encoders=False)
    object.__setattr__(workload.options, "height", 78)  # as a Hub workload's options allow
    with pytest.raises(ConfigError, match="rounds this size to 64x64"):
        workload.generate_other()


def test_pipeline_that_cannot_run_in_bfloat16_says_what_to_do(build, folder):
    with pytest.raises(ConfigError, match="--dtype float16"):
        build(str(folder), torch.bfloat16, steps=1).generate()


def test_remote_code_runs_only_when_asked_for(build, folder):
    marker = folder / "ran"
    (folder / "custom.py").write_text(
        f"open({str(marker)!r}, 'w').close()\n"
        "from diffusers import DDPMPipeline\n"
        "class Custom(DDPMPipeline): pass\n"
    )
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(
        json.dumps(index | {"_class_name": ["custom", "Custom"]})
    )
    with pytest.raises(ConfigError, match="trust_remote_code"):
        check(HubOptions(source=str(folder)))
    with pytest.raises(ValueError, match="trust_remote_code"):
        build(str(folder))
    assert not marker.exists()
    assert type(build(str(folder), trust_remote_code=True).pipeline).__name__ == "Custom"


def test_folder_that_is_no_pipeline(tmp_path):
    with pytest.raises(ConfigError, match="not a diffusers pipeline"):
        check(HubOptions(source=str(tmp_path)))


def test_refusal_is_found_behind_a_connection_error():
    refusal = OSError()
    refusal.response = SimpleNamespace(status_code=403)
    error = OSError("check your connection")
    error.__cause__ = refusal
    assert "gated" in hub_problem(error)
