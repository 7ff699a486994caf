"""What the fused backends do not implement is refused by name, before or after fusing."""

import copy
import functools

import pytest
import torch
import triton
from diffusers import FluxTransformer2DModel, HunyuanDiT2DModel, TaylorSeerCacheConfig
from diffusers.models.activations import GELU
from diffusers.models.attention_dispatch import attention_backend
from diffusers.models.transformers.transformer_flux import (
    FluxAttnProcessor,
    FluxSingleTransformerBlock,
)
from peft import LoKrConfig, LoraConfig
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from bench_backends import Unsupported, optimize
from bench_backends.backends.fused import obstacles
from bench_backends.toolkit.fused import dense
from support import bench
from tiny_pipelines import SMALL_FLUX, small_flux_inputs

CONFIG = SMALL_FLUX | {"num_single_layers": 1}


class Custom(FluxAttnProcessor):
    pass


def add_lora(model, kind=LoraConfig, **options):
    model.add_adapter(kind(r=1, target_modules=["to_k"], **options))


def hook_a_lora(model):
    add_lora(model)
    model.transformer_blocks[0].attn.to_k.lora_A.default.register_forward_hook(lambda *_: None)


def disable_fused_lora(model):
    add_lora(model)
    model.fuse_lora()
    model.disable_adapters()


def choose_attention_backend(model):
    # `set_attention_backend` does this, and also changes the default of the whole process.
    model.transformer_blocks[0].attn.processor._attention_backend = "sage"


def hook_a_layer(model):
    model.transformer_blocks[0].ff.register_forward_hook(lambda *_: None)


def cache_attention(model):
    model.enable_cache(TaylorSeerCacheConfig())


CHANGES = {
    "a DoRA, unless it is fused.*blocks.0.attn.to_k": lambda m: add_lora(m, use_dora=True),
    r"the adapter peft.*lokr.*blocks.0.attn.to_k": lambda m: add_lora(m, LoKrConfig),
    "a hook on a LoRA": hook_a_lora,
    "disabled but still fused into the weights": disable_fused_lora,
    "processor was a FluxAttnProcessor, and is now a Custom": lambda m: m.set_attn_processor(
        Custom()
    ),
    "the attention backend sage": choose_attention_backend,
    r"a hook was added.*\(at transformer_blocks.0.ff\)": hook_a_layer,
    "a hook for offloading or caching.*attn": cache_attention,
    "a block or layer is used twice": lambda m: m.transformer_blocks.append(
        m.transformer_blocks[0]
    ),
    "a GELU was replaced by a ReLU": lambda m: setattr(
        m.single_transformer_blocks[0], "act_mlp", nn.ReLU()
    ),
    "approximate was 'tanh', and is now 'none'": lambda m: setattr(
        m.transformer_blocks[0].ff.net[0], "approximate", "none"
    ),
    "p was 0.0, and is now 0.5": lambda m: setattr(m.transformer_blocks[0].ff.net[1], "p", 0.5),
    "the method gelu was replaced": lambda m: setattr(
        m.transformer_blocks[0].ff.net[0], "gelu", torch.relu
    ),
    "a Linear was added .*to_qkv": lambda m: m.fuse_qkv_projections(),
    "a Linear was removed .*net.2": lambda m: delattr(m.transformer_blocks[0].ff.net, "2"),
}


@pytest.fixture
def model(device):
    return FluxTransformer2DModel(**CONFIG).to(device)


@pytest.fixture
def inputs(device):
    return small_flux_inputs(device=device)


@pytest.mark.parametrize("message", CHANGES)
def test_changed_model(model, message):
    CHANGES[message](model.bfloat16())
    addresses = [weight.data_ptr() for weight in model.parameters()]
    with pytest.raises(Unsupported, match=message):
        optimize(model, "fused-fp8")
    assert [weight.data_ptr() for weight in model.parameters()] == addresses


@pytest.mark.parametrize("message", CHANGES)
def test_model_changed_after_fusing(model, inputs, message):
    optimize(model, "fused")
    CHANGES[message](model)
    with pytest.raises(Unsupported, match=message):
        model(**inputs)


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        (FluxSingleTransformerBlock, "forward"),
        (FluxAttnProcessor, "__call__"),
        (GELU, "gelu"),
    ],
)
def test_method_replaced_on_its_class(model, inputs, monkeypatch, kind, method):
    fused = optimize(FluxTransformer2DModel(**CONFIG).to(model.device), "fused")
    original = getattr(kind, method)
    patch = functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs))
    monkeypatch.setattr(kind, method, patch)
    for use in (lambda: optimize(model, "fused"), lambda: fused(**inputs)):
        with pytest.raises(Unsupported, match=f"{kind.__name__}.{method}"):
            use()
    monkeypatch.undo()
    assert fused(**inputs).sample.shape == (1, 2, 4)


def test_constructor_replaced_on_its_class(model, monkeypatch):
    original = nn.Linear.__init__
    monkeypatch.setattr(nn.Linear, "__init__", lambda *args, **kwargs: original(*args, **kwargs))
    with pytest.raises(Unsupported, match=r"Linear\.__init__ was replaced"):
        optimize(model, "fused")


def test_skipping_initialisation_is_no_change(model, inputs, monkeypatch):
    expected = model(**inputs).sample
    monkeypatch.setattr(nn.Linear, "reset_parameters", lambda _: None)
    torch.testing.assert_close(optimize(model, "fused")(**inputs).sample, expected)


def test_forward_taken_from_another_layer(model, monkeypatch):
    monkeypatch.setattr(nn.SiLU, "forward", nn.Tanh.forward)
    with pytest.raises(Unsupported, match=r"SiLU\.forward was replaced"):
        optimize(model, "fused")


def test_decoder_class_or_weight_changed_after_fusing(build, device, monkeypatch):
    pipeline = build("flux-tiny", device=device, depth=1).pipeline
    vae = optimize(pipeline, "fused", targets=["vae.decode"]).vae
    monkeypatch.setattr(type(vae.decoder), "forward", lambda _, latents: latents)
    with pytest.raises(Unsupported, match=r"Decoder\.forward was replaced"):
        vae.decode(torch.zeros(1, 16, 2, 2, device=device))
    monkeypatch.undo()
    vae.decoder.conv_norm_out.bias = None
    with pytest.raises(Unsupported, match=r"bias was a Tensor.*\(at conv_norm_out"):
        vae.decode(torch.zeros(1, 16, 2, 2, device=device))


def test_hooks_on_all_modules(model, inputs):
    optimize(model, "fused")
    with FlopCounterMode(display=False), pytest.raises(Unsupported, match="hooks on all modules"):
        model(**inputs)


def test_layer_without_its_bias(model):
    model.transformer_blocks[0].attn.to_q.bias = None
    with pytest.raises(Unsupported, match=r"bias .* now unset \(at transformer_blocks.0.attn.to_q"):
        optimize(model, "fused")


def test_decoder_with_other_blocks_or_changed_after_fusing(build, device):
    pipeline = build("flux-tiny", device=device, depth=1).pipeline
    stock = pipeline.vae
    blocks = {"up_block_types": ["AttnUpDecoderBlock2D"] * 4}
    pipeline.vae = type(stock).from_config(stock.config | blocks).to(device)
    with pytest.raises(Unsupported, match="the decoder block AttnUpDecoderBlock2D"):
        optimize(pipeline, "fused", targets=["vae.decode"])

    pipeline.vae = stock
    optimize(pipeline, "fused", targets=["vae.decode"])
    stock.decoder.up_blocks[0].resnets[0].conv1.register_forward_hook(lambda *_: None)
    with pytest.raises(Unsupported, match=r"vae.decode.* a hook .*resnets.0.conv1"):
        stock.decode(torch.zeros(1, 16, 2, 2, device=device))


def test_what_the_decoder_would_otherwise_ignore(build, device):
    pipeline = build("flux-tiny", device=device, depth=1).pipeline
    vae = optimize(pipeline, "fused", targets=["vae.decode"]).vae
    latents = torch.zeros(1, 16, 2, 2, device=device)
    with torch.enable_grad(), pytest.raises(Unsupported, match="gradients"):
        vae.tiled_decode(latents.clone().requires_grad_()).sample.sum().backward()
    with pytest.raises(Unsupported, match="the argument latent_embeds"):
        vae.decoder(latents, latents)
    with pytest.raises(Unsupported, match="float64"):
        vae.decode(latents.double())
    conv = vae.decoder.mid_block.resnets[0].conv2
    expected, stock_method = vae.decode(latents).sample, conv._conv_forward
    conv._conv_forward = lambda x, *weights: stock_method(x.roll(1, 3), *weights)
    with pytest.raises(Unsupported, match="_conv_forward was replaced"):
        vae.decode(latents)
    conv._conv_forward = stock_method
    vae.train().enable_gradient_checkpointing()
    torch.testing.assert_close(vae.decode(latents).sample, expected)
    conv.padding_mode = "circular"
    with pytest.raises(Unsupported, match="padding_mode was 'zeros', and is now 'circular'"):
        vae.decode(latents)


def test_inputs_that_only_autocast_would_let_pass(model, inputs, device):
    optimize(model.bfloat16(), "fused")
    message = "inputs in torch.float32 to weights in torch.bfloat16"
    with torch.autocast(device, torch.bfloat16), pytest.raises(Unsupported, match=message):
        model(**inputs)


def test_attention_backend_of_the_process(model, inputs):
    optimize(model, "fused")
    with attention_backend("_native_math"), pytest.raises(Unsupported, match="_native_math"):
        model(**inputs)


def test_a_card_with_too_little_shared_memory_is_found_before_any_weight_is_freed(
    model, monkeypatch
):
    def too_large(*_):
        raise triton.OutOfResources(114688, 101376, "shared memory")

    monkeypatch.setattr(obstacles, "thresholds_for", lambda _: None)
    monkeypatch.setattr(obstacles, "cast_obstacle", dense.cast_obstacle.__wrapped__)
    monkeypatch.setattr(dense, "quantise_int8", too_large)
    with pytest.raises(
        Unsupported, match=r"the cast of 80 inputs fails on this card.*shared memory"
    ):
        optimize(model.bfloat16(), "fused-int8")
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}


def test_fp8_weights_cannot_be_saved_or_unfused(model, inputs, tmp_path):
    inputs = {name: tensor.bfloat16() for name, tensor in inputs.items()}
    model.bfloat16().save_pretrained(tmp_path)
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    layers = ["norm1.linear", "to_k"]
    model.add_adapter(LoraConfig(r=1, target_modules=layers, init_lora_weights=False))
    model.fuse_lora()
    expected = optimize(model, "fused-fp8")(**inputs).sample

    for change in (lambda: model.save_pretrained(tmp_path), model.unfuse_lora):
        with pytest.raises(Unsupported, match="that went to 8 bits"):
            change()
    assert torch.equal(model(**inputs).sample, expected)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files


def test_weights_replaced_after_fusing(model, inputs):
    expected = copy.deepcopy(model).half().float()(**inputs).sample
    optimize(model, "fused")(**inputs)
    torch.testing.assert_close(model.half().float()(**inputs).sample, expected)
    model.transformer_blocks[0].ff.half()
    with pytest.raises(Unsupported, match="several dtypes"):
        model(**inputs)


def test_argument(model, inputs):
    optimize(model, "fused")
    assert model(**inputs, joint_attention_kwargs={"scale": 0.5}).sample.shape == (1, 2, 4)
    with pytest.raises(Unsupported, match="the argument joint_attention_kwargs"):
        model(**inputs, joint_attention_kwargs={"attention_mask": torch.ones(5, 5)})


@pytest.mark.parametrize("offload", ["enable_layerwise_casting", "enable_group_offload"])
def test_hooks_that_move_weights(model, offload):
    arguments = {
        "onload_device": model.device,
        "offload_device": model.device,
        "num_blocks_per_group": 1,
    }
    getattr(model, offload)(**arguments if "group" in offload else {})
    with pytest.raises(Unsupported, match="hooks that offload or cast"):
        optimize(model, "fused")


def test_block_whose_forward_cannot_be_reached(model):
    model.transformer_blocks[0].forward = lambda **_: None
    with pytest.raises(Unsupported, match=r"a replaced method forward \(at transformer_blocks.0"):
        optimize(model, "fused")


def test_block_called_past_its_model_still_notices_changes(model, device):
    block, x = optimize(model, "fused").transformer_blocks[0], torch.randn(1, 2, 16, device=device)
    arguments = x, x, x[0, :1], (torch.ones(4, 16, device=device),) * 2
    for change in (
        lambda: None,
        lambda: setattr(block.attn.to_v, "weight", nn.Parameter(block.attn.to_v.weight * 2)),
        lambda: add_lora(model, init_lora_weights=False),
        lambda: model.set_adapters("default", 3.0),
    ):
        change()
        torch.testing.assert_close(block(*arguments), type(block).forward(block, *arguments))
    block.ff.register_forward_hook(lambda *_: None)
    with pytest.raises(Unsupported, match="a hook was added"):
        block(*arguments)


def test_gradients(model, inputs):
    optimize(model, "fused")
    with torch.enable_grad():
        output = model(**inputs).sample
        with pytest.raises(Unsupported, match="gradients"):
            output.sum().backward()
        inputs["hidden_states"].requires_grad_()
        with pytest.raises(Unsupported, match="gradients"):
            model(**inputs)


def test_other_models_and_weights(model, device):
    with pytest.raises(Unsupported, match=r"Linear\.forward; the stack fp8-linear\+"):
        optimize(nn.Linear(2, 2, device=device), "fused")

    sizes = {"num_attention_heads": 1, "attention_head_dim": 8, "hidden_size": 8, "num_layers": 2}
    sizes |= {"in_channels": 4, "patch_size": 2, "cross_attention_dim_t5": 8}
    with pytest.raises(Unsupported, match="activation_fn = 'geglu'"):
        optimize(HunyuanDiT2DModel(activation_fn="geglu", **sizes).to(device), "fused")
    with pytest.raises(Unsupported, match="no multiple of 16"):
        optimize(HunyuanDiT2DModel(**sizes).to(device).bfloat16(), "fused-fp8")

    model.transformer_blocks[0].ff.half()
    with pytest.raises(Unsupported, match=r"several dtypes .*\(at transformer_blocks.0.ff"):
        optimize(model, "fused")


@pytest.mark.slow
def test_a_cpu_without_the_interpreter(tmp_path):
    with pytest.raises(Unsupported, match="is on cpu, and fusing it needs an NVIDIA GPU"):
        optimize(FluxTransformer2DModel(**CONFIG), "fused")
    arguments = ["--workload", "toy", "--device", "cpu", "--samples", "2", "--backends", "fused"]
    row = bench(tmp_path, *arguments).rows["fused"]
    assert (row["status"], row["reason"]) == ("unavailable", "needs an NVIDIA GPU")
