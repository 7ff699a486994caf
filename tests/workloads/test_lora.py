"""`workload.lora` against the sum that it stands for: each weight plus scale times B @ A."""

import pytest
import torch
from safetensors.torch import save_file

from bench_backends import ConfigError
from bench_backends.toolkit.pipelines.lora import load_lora

FLUX = {
    "transformer": "transformer_blocks.0.attn.to_v",
    "text_encoder": "encoder.layers.0.self_attn.v_proj",
}


def layer_of(pipeline, component, path):
    layers = getattr(pipeline, component).named_modules()
    return next(layer for name, layer in layers if name.endswith(path))


def weight_in_effect(layer):
    return (layer(torch.eye(layer.in_features)) - layer(torch.zeros(1, layer.in_features))).T


def write_lora(file, pipeline, layers, **more):
    """Returns what it adds to each component's layer."""
    tensors, deltas = {}, {}
    for component, path in layers.items():
        model, layer = getattr(pipeline, component), layer_of(pipeline, component, path)
        [name] = [name for name, each in model.named_modules() if each is layer]
        down, up = torch.randn(2, layer.in_features), torch.randn(layer.out_features, 2)
        tensors[f"{component}.{name}.lora_A.weight"] = down
        tensors[f"{component}.{name}.lora_B.weight"] = up
        deltas[component] = up @ down
    save_file(tensors | more, file)
    return deltas


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("own_scale", [None, 0.25, 0], ids=["alone", "beside", "beside disabled"])
def test_every_part_gets_it_and_the_pipelines_own_keeps_its_scale(build, tmp_path, fuse, own_scale):
    pipeline, file = build("flux-tiny").pipeline, tmp_path / "new.safetensors"
    before = {name: layer_of(pipeline, name, path).weight.clone() for name, path in FLUX.items()}
    new = write_lora(file, pipeline, FLUX)
    own = write_lora(tmp_path / "own.safetensors", pipeline, FLUX)
    if own_scale is not None:
        pipeline.load_lora_weights(tmp_path / "own.safetensors")
        pipeline.set_adapters("default_0", own_scale or 1.0)
    if own_scale == 0:
        pipeline.disable_lora()
    load_lora(pipeline, str(file), 0.5, fuse)
    for name, path in FLUX.items():
        layer = layer_of(pipeline, name, path)
        expected = before[name] + 0.5 * new[name] + (own_scale or 0) * own[name]
        torch.testing.assert_close(weight_in_effect(layer), expected)
        assert (type(layer) is torch.nn.Linear) == fuse


@pytest.mark.parametrize("fuse", [False, True])
def test_a_second_transformer_keeps_its_own(build, tmp_path, fuse):
    pipeline, path = build("wan-tiny").pipeline, "blocks.0.attn1.to_v"
    before = layer_of(pipeline, "transformer_2", path).weight.clone()
    low = write_lora(tmp_path / "low.safetensors", pipeline, {"transformer": path})["transformer"]
    write_lora(tmp_path / "high.safetensors", pipeline, {"transformer": path})
    pipeline.load_lora_weights(tmp_path / "low.safetensors", load_into_transformer_2=True)
    load_lora(pipeline, str(tmp_path / "high.safetensors"), 0.5, fuse)
    layer = layer_of(pipeline, "transformer_2", path)
    torch.testing.assert_close(weight_in_effect(layer), before + low)


def test_fusing_keeps_the_norms_of_a_control_lora(build, tmp_path):
    pipeline, file = build("flux-tiny").pipeline, tmp_path / "control.safetensors"
    name = "transformer_blocks.0.attn.norm_q.weight"
    norm = torch.rand_like(pipeline.transformer.get_parameter(name))
    write_lora(file, pipeline, FLUX, **{f"transformer.{name}": norm})
    load_lora(pipeline, str(file), 1.0, fuse=True)
    assert torch.equal(pipeline.transformer.get_parameter(name), norm)


def test_what_would_have_no_effect_is_refused(build, tmp_path):
    pipeline, file = build("flux-tiny").pipeline, tmp_path / "own.safetensors"
    write_lora(file, pipeline, FLUX)
    pipeline.load_lora_weights(file)
    save_file({"unet.mid.lora_A.weight": torch.ones(2, 2)}, tmp_path / "other.safetensors")
    with pytest.raises(ConfigError, match="belongs to this model"):
        load_lora(pipeline, str(tmp_path / "other.safetensors"), 1.0, fuse=False)
    pipeline.fuse_lora()
    with pytest.raises(ConfigError, match="call unload_lora_weights"):
        load_lora(pipeline, str(file), 1.0, fuse=False)
