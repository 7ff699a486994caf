"""LoRAs and fused projections after `optimize`."""

import copy

import pytest
import torch
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict

import bench_backends as bb
from bench_backends.core.models.evidence import LayerCounter
from bench_backends.core.models.torch_private import compiler_activity
from support import PLANTED
from tiny_pipelines import small_flux


@pytest.fixture(autouse=True)
def _planted(monkeypatch):
    monkeypatch.syspath_prepend(PLANTED)


def lora(model, rank, alpha):
    """The weights of a LoRA for this model, as a file would hold them."""
    model = copy.deepcopy(model)
    layers = ["to_v", "ff.net.2"]
    model.add_adapter(LoraConfig(r=rank, target_modules=layers, init_lora_weights=False))
    weights = {f"transformer.{k}": v for k, v in get_peft_model_state_dict(model).items()}
    metadata = {"r": rank, "lora_alpha": alpha, "target_modules": layers}
    return weights, {f"transformer.{key}": value for key, value in metadata.items()}


def load(model, adapter, **options):
    weights, metadata = adapter
    model.load_lora_adapter(dict(weights), metadata=metadata, adapter_name="style", **options)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inductor-regional", "aoti-regional"])
def test_hot_swap_compiles_nothing(backend):
    model, inputs = small_flux()
    first, second = lora(model, rank=4, alpha=8), lora(model, rank=2, alpha=16)
    twin = copy.deepcopy(model)
    load(twin, second)
    model.enable_lora_hotswap(target_rank=4)
    load(model, first)
    layers, eager_runs = LayerCounter(model), LayerCounter(model).count(lambda: model(**inputs))
    before = bb.optimize(model, backend, example=inputs)(**inputs)[0]
    compiled = compiler_activity()

    load(model, second, hotswap=True)
    torch.testing.assert_close(model(**inputs), twin(**inputs), atol=1e-4, rtol=0)
    assert (model(**inputs)[0] - before).abs().max() > 0.01
    assert compiler_activity() == compiled
    assert layers.count(lambda: model(**inputs)) < eager_runs / 2
    if backend == "aoti-regional":
        model.set_adapters("style", 1.0)
        with pytest.raises(
            bb.Unsupported, match=r"LoRA's or adapter's scaling\.style was a Tensor"
        ):
            model(**inputs)


def test_scale_that_a_call_gives_a_lora_is_not_ignored():
    model, inputs = small_flux()
    load(model, lora(model, rank=2, alpha=2))
    vars(model)["blocks"] = model.transformer_blocks
    bb.optimize(model, "copiesblocks")(**inputs)
    with pytest.raises(bb.Unsupported, match=r"scaling\.style was 1\.0, and is now 0\.5"):
        model(**inputs, joint_attention_kwargs={"scale": 0.5})


@pytest.mark.slow
def test_weights_behind_fused_projections(tmp_path):
    model, inputs = small_flux()
    other, _ = small_flux()
    bb.optimize(model, "inductor-regional", fuse_qkv=True)(**inputs)
    for assign in (False, True):
        other.transformer_blocks[0].attn.to_v.weight.mul_(-4)
        model.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
        torch.testing.assert_close(model(**inputs), other(**inputs), atol=1e-4, rtol=0)
    model.save_pretrained(tmp_path)
    saved = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(saved.state_dict(), other.state_dict(), atol=0, rtol=0)

    adapter, message = lora(other, 2, 2), r"run past the LoRA .*attn\.to_v"
    load(model, adapter)
    with pytest.raises(bb.Unsupported, match=message):
        model(**inputs)
    load(other, adapter)
    with pytest.raises(bb.Unsupported, match=message):
        bb.optimize(other, "inductor", fuse_qkv=True)


def test_lora_that_arrives_during_a_call_is_not_the_models_own_state():
    model, inputs = small_flux()
    adapter, waiting = lora(model, 2, 2), []
    model.proj_out.register_forward_hook(lambda *_: waiting.pop()() if waiting else None)
    bb.optimize(model, "copies")
    waiting.append(lambda: load(model, adapter))
    model(**inputs)
    with pytest.raises(bb.Unsupported, match="a LoRA"):
        model(**inputs)
