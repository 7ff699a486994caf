"""A weight in 8 bits takes what is written to it, and refuses any other use by name."""

import copy
import io

import pytest
import torch
from peft import LoraConfig
from torch import nn

import bench_backends as bb
from bench_backends.toolkit.fused import Kernels
from bench_backends.toolkit.quantised import QuantisedLinear, quantise_
from fused_checks import error, seeded
from tiny_pipelines import small_flux

BACKENDS = ["int8-linear", "fp8-linear", "fused-int8", "fused-fp8", "fp8-linear+fused"]


def copy_each(tensors, checkpoint):
    for name, tensor in tensors:
        tensor.copy_(checkpoint[name])


WRITES = {
    "named_parameters": lambda model, new: copy_each(model.named_parameters(), new),
    "state_dict": lambda model, new: copy_each(model.state_dict().items(), new),
    "load_state_dict": lambda model, new: model.load_state_dict(new),
}


def flux(device):
    model, inputs = small_flux(torch.bfloat16, device, num_single_layers=1)
    return seeded(model, device), inputs


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_written_weights_give_what_a_model_that_began_with_them_gives(backend, device):
    model, inputs = flux(device)
    other = copy.deepcopy(model)
    before = bb.optimize(model, backend)(**inputs)[0]
    for write in WRITES.values():
        for weight in other.parameters():
            weight.add_(torch.randn_like(weight) / 10)
        write(model, other.state_dict())
        got = model(**inputs)[0]
        assert torch.equal(got, bb.optimize(copy.deepcopy(other), backend)(**inputs)[0])
        assert error(before, got) > 0.1


@pytest.mark.parametrize("backend", ["int8-linear", "fused-fp8"])
def test_whatever_reads_a_weight_is_refused_and_changes_nothing(backend, device):
    model, inputs = flux(device)
    expected = bb.optimize(model, backend)(**inputs)[0]
    layer = model.transformer_blocks[0].attn.to_v
    for use in (
        model.fuse_qkv_projections,
        layer.weight.tolist,
        lambda: layer.weight.mul_(2),
        lambda: layer.weight[:1].copy_(layer.bias),
        lambda: layer.weight.data.add_(1),
        lambda: setattr(layer.weight, "data", torch.zeros(16, 16)),
        lambda: setattr(layer, "weight", nn.Parameter(torch.zeros(16, 16))),
        lambda: model.add_adapter(LoraConfig(r=2, target_modules=["to_v"], use_dora=True)),
    ):
        with pytest.raises(bb.Unsupported, match="went to 8 bits"):
            use()
    assert torch.equal(model(**inputs)[0], expected)


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_the_bound_for_a_gelu_in_fp8_follows_a_write(device, name):
    layer = nn.Linear(32, 16).to(device, torch.bfloat16)
    kernels = Kernels("fp8", torch.bfloat16, layer.weight.device)
    larger = getattr(layer, name) * 64
    bounds = kernels.dense(layer)._bounds
    before = torch.stack(bounds)
    getattr(layer, name).copy_(larger)
    kernels.follow_new_weights()
    assert (torch.stack(bounds) / before).tolist() == ([64, 1] if name == "weight" else [1, 64])


def test_a_refused_checkpoint_or_fusing_changes_nothing():
    model, inputs = flux("cpu")
    other = bb.optimize(small_flux(torch.bfloat16, num_single_layers=1)[0], "fp8-linear")
    with pytest.raises(bb.Unsupported, match=r"to_q.weight is in rotated torch.int8, and cannot"):
        bb.optimize(model, "int8-linear").load_state_dict(other.state_dict())
    assert torch.equal(model.x_embedder.weight, flux("cpu")[0].x_embedder.weight)
    model.add_adapter(LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
    expected = model(**inputs)[0]
    with pytest.raises(bb.Unsupported, match="went to 8 bits"):
        model.fuse_lora(lora_scale=0.5)
    assert torch.equal(model(**inputs)[0], expected)


def test_a_dora_is_refused_before_any_weight_is_freed_unless_it_is_fused():
    model, inputs = flux("cpu")
    config = LoraConfig(r=2, target_modules=["to_v"], use_dora=True, init_lora_weights=False)
    model.add_adapter(config)
    with pytest.raises(bb.Unsupported, match=r"to_v.base_layer cannot go to 8 bits: its DoRA"):
        bb.optimize(model, "int8-linear")
    expected = model(**inputs)[0]
    model.fuse_lora()
    assert 0 < error(bb.optimize(model, "int8-linear")(**inputs)[0], expected) < 0.05


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_in_8_bits_can_be_kept_and_loaded_again(assign):
    layer, x = quantise_(nn.Linear(32, 16), torch.int8), torch.randn(3, 32)
    expected, file = layer(x), io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    for kept in (copy.deepcopy(layer.state_dict()), torch.load(file, weights_only=True)):
        layer.load_state_dict(nn.Linear(32, 16).state_dict(), assign=assign)
        assert not torch.equal(layer(x), expected)
        layer.load_state_dict(kept, assign=assign)
        assert torch.equal(layer(x), expected)


class AsksForTheDtype(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(32, 32)])

    def forward(self, x):
        return self.blocks[0](x.to(self.blocks[0].weight.dtype))


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "options"), [("inductor", {"fullgraph": True}), ("aoti", {})])
def test_a_compiled_model_may_ask_a_weight_for_its_dtype(compiler, options):
    model, x = AsksForTheDtype().eval(), torch.randn(3, 32).double()
    expected = model(x)
    bb.optimize(model, f"int8-linear+{compiler}", example=x, **options)
    assert 0 < error(model(x), expected) < 0.02


def test_a_layer_of_a_fused_block_can_be_called_on_its_own(device):
    model, _ = flux(device)
    layer, x = model.transformer_blocks[0].norm1.linear, torch.randn(1, 16).to(device, model.dtype)
    expected = layer(x)
    bb.optimize(model, "fused-int8")
    assert type(layer) is QuantisedLinear
    assert 0 < error(layer(x), expected) < 0.02
