"""Quantised checkpoints: the 8-bit backends convert them, and the others say why they cannot."""

import diffusers as d
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import bench_backends as bb
from bench_backends.toolkit.quantised import QuantisedLinear
from fused_checks import error, load_lora, lora_for, small_denoiser

FORMATS = {"gguf": "GGUF", "fp8": "fp8", "torchao": "torchao's Int8Tensor"}


def loaded(kind, folder, device):
    """As diffusers loads it, with a function that calls it."""
    model, call = small_denoiser("flux", torch.bfloat16, device)
    model.save_pretrained(folder)
    if kind == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig

        config = d.TorchAoConfig(Int8WeightOnlyConfig(version=2))
        load = {"quantization_config": config, "torch_dtype": torch.bfloat16}
        return type(model).from_pretrained(folder, **load).to(device), call
    weights = {name: weight.float().cpu() for name, weight in model.state_dict().items()}
    packed = [name for name, weight in weights.items() if "blocks." in name and weight.dim() == 2]
    if kind == "gguf":
        gguf, file = pytest.importorskip("gguf"), folder / "model.gguf"
        writer, q8 = gguf.GGUFWriter(file, "flux"), gguf.GGMLQuantizationType.Q8_0
        for name, weight in weights.items():
            values = gguf.quantize(weight.numpy(), q8) if name in packed else weight.numpy()
            writer.add_tensor(name, values, raw_dtype=q8 if name in packed else None)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        config = d.GGUFQuantizationConfig(compute_dtype=torch.bfloat16)
    else:
        for name in packed:
            scales = weights[f"{name}_scale"] = weights[name].abs().amax(1) / 448
            weights[name] = (weights[name] / scales[:, None]).to(torch.float8_e4m3fn)
        save_file(weights, file := folder / "model.safetensors")
        config = d.BFLQuantizationConfig(compute_dtype=torch.bfloat16)
    load = {"config": str(folder), "quantization_config": config, "torch_dtype": torch.bfloat16}
    return type(model).from_single_file(str(file), **load).to(device), call


@pytest.mark.parametrize("backend", ["int8-linear", "fp8-linear", "fused-fp8", "fused-int8"])
@pytest.mark.parametrize("kind", FORMATS)
def test_the_8_bit_backends_convert_each_layer(device, tmp_path, kind, backend):
    model, call = loaded(kind, tmp_path, device)
    expected = call(model)
    bb.optimize(model, backend, skip=["proj_mlp"])
    assert 0 < error(call(model), expected) < (0.04 if "int8" in backend else 0.1)
    assert type(model.transformer_blocks[0].attn.to_q) is QuantisedLinear
    assert type(model.single_transformer_blocks[0].proj_mlp) is not QuantisedLinear
    with pytest.raises(bb.Unsupported, match="were freed"):
        bb.restore(model)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_a_converted_checkpoint_takes_a_lora_and_is_streamed(device, tmp_path, kind):
    (model, call), (twin, _) = (
        loaded(kind, tmp_path, device),
        small_denoiser("flux", torch.bfloat16, device),
    )
    lora = lora_for(twin, 2, seed=1)
    before = call(bb.optimize(model, "fused-int8", offload=True))
    for each in (model, twin):
        load_lora(each, lora, "a")
    assert error(call(model), call(twin)) < min(0.1, error(before, call(twin)) / 2)


@pytest.mark.parametrize("kind", FORMATS)
def test_the_lossless_fused_backend_says_that_they_are_quantised(device, tmp_path, kind):
    model, call = loaded(kind, tmp_path, device)
    expected = call(model)
    with pytest.raises(bb.Unsupported, match=f"quantised, as {FORMATS[kind]} .*fused-int8 convert"):
        bb.optimize(model, "fused")
    assert torch.equal(call(model), expected)


@pytest.mark.parametrize("kind", ["gguf", "torchao"])
def test_aotinductor_says_so_too(tmp_path, kind):
    model, call = loaded(kind, tmp_path, "cpu")
    with pytest.raises(bb.Unsupported, match=f"weights are quantised, as {FORMATS[kind]}"):
        bb.optimize(model, "aoti-regional", example=lambda: call(model))


@pytest.mark.parametrize("backend", ["int8-linear", "fused-int8"])
def test_a_format_that_cannot_be_converted_is_named(device, backend):
    class Linear4bit(nn.Linear):
        pass

    model, _ = small_denoiser("flux", torch.bfloat16, device)
    for path, layer in model.named_modules():
        if "blocks." in path and type(layer) is nn.Linear:
            layer.__class__, layer.weight = Linear4bit, nn.Parameter(layer.weight.byte(), False)
    with pytest.raises(bb.Unsupported, match=r"quantised.* as Linear4bit in torch.uint8"):
        bb.optimize(model, backend)
