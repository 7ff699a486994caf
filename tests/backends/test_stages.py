"""The stages that work on any model."""

import copy

import diffusers
import pytest
import torch
from diffusers.models.attention import FeedForward
from peft import LoraConfig
from torch import nn

import bench_backends as bb
from bench_backends.kernels.linear_8bit import FP8, largest_row_norm, quantise_rows
from bench_backends.testing import check_changes
from bench_backends.toolkit.quantised import QuantisedLinear, quantise_

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def error(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()


@pytest.fixture
def step(build):
    """Of a named model: its denoiser, and a function that runs a whole generation."""

    def make(name="flux-tiny", dtype=torch.float32, **options):
        small = {"steps": 2, "text_encoders": False, "call": {"output_type": "latent"}}
        workload = build(name, dtype, **small | options)
        return workload.pipeline, lambda: workload.generate()[0]

    return make


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("bits", "limit"), [(torch.int8, 0.015), (FP8, 0.05)])
@pytest.mark.parametrize("shape", [(1, 96), (2, 33, 96), (0, 96)])
@pytest.mark.parametrize("bias", [True, False])
def test_layer_against_float64(device, dtype, bits, limit, shape, bias):
    linear = nn.Linear(96, 48, bias=bias).to(device, dtype)
    x = torch.randn(shape, device=device, dtype=dtype) * 1000
    x[..., :1, :] *= len(shape) == 2  # a token of zeros
    got = quantise_(copy.deepcopy(linear), bits)(x)
    expected = copy.deepcopy(linear).double()(x.double())
    assert (got.dtype, got.shape) == (dtype, expected.shape)
    assert not got.numel() or 0 < error(got, expected) < limit


def test_int8_stands_outlier_channels():
    """As in trained models, the weights of such a channel are small, so all channels matter."""
    linear, x = nn.Linear(256, 256, bias=False), torch.randn(64, 256)
    x[:, 7] *= 30
    linear.weight[:, 7] /= 30
    rotated, plain = (
        quantise_(copy.deepcopy(linear), torch.int8, is_rotated=each) for each in (True, False)
    )
    assert error(rotated(x), linear(x)) < 0.02 < error(plain(x), linear(x)) / 2


@pytest.mark.parametrize(
    ("name", "layers"),
    [("flux-tiny", 44), ("wan-tiny", 20), ("qwen-image-tiny", 24), ("sdxl-tiny", None)],
)
@pytest.mark.parametrize("stage", ["int8-linear", "fp8-linear"])
def test_blocks_go_to_8_bits_and_their_modulation_stays(step, name, layers, stage):
    pipeline, generate = step(name)
    expected = generate()
    bb.optimize(pipeline, stage)
    model = getattr(pipeline, "transformer", None) or pipeline.unet
    paths = [path for path, each in model.named_modules() if isinstance(each, QuantisedLinear)]
    assert len(paths) == layers or (layers is None and paths)
    assert not [path for path in paths if "norm" in path or "mod" in path or "emb" in path]
    assert 1e-4 < error(generate(), expected) < 0.2


@pytest.mark.parametrize("stack", ["int8-linear+attention:_native_math", "fp8-linear"])
@pytest.mark.slow
def test_no_graph_break(step, stack):
    (pipeline, generate), (twin, generate_twin) = step(depth=1), step(depth=1)
    bb.optimize(pipeline, f"{stack}+dynamo:eager", fullgraph=True)
    bb.optimize(twin, stack)
    assert torch.equal(generate(), generate_twin())


def test_skip_names_layers_by_whole_names(step):
    pipeline, _ = step()
    for skip, message in ((["to_z"], "'to_z' matches no layer"), (["*"], "every layer")):
        with pytest.raises(bb.ConfigError, match=message):
            bb.optimize(pipeline, "int8-linear", skip=skip)
    bb.optimize(pipeline, "int8-linear", skip=["transformer_blocks.0", "to_?"])
    layers = dict(pipeline.transformer.named_modules())
    stayed = ["transformer_blocks.0.ff.net.2", "single_transformer_blocks.1.attn.to_q"]
    went = ["single_transformer_blocks.0.proj_out", "transformer_blocks.1.attn.to_out.0"]
    assert [type(layers[path]) for path in stayed + went] == [nn.Linear] * 2 + [QuantisedLinear] * 2


def test_what_is_done_to_a_model_in_8_bits(step, tmp_path):
    (pipeline, generate), (other, generate_other) = step(depth=1), step(depth=1, seed=1)
    model = bb.optimize(pipeline, "fp8-linear").transformer
    other.transformer.load_state_dict(
        model_weights := step(depth=1, seed=2)[0].transformer.state_dict()
    )
    before = generate()
    model.load_state_dict(model_weights)
    assert error(generate(), before) > 0.1
    bb.optimize(other, "fp8-linear")
    buffers = [dict(each.named_buffers()) for each in (model, other.transformer)]
    torch.testing.assert_close(*buffers, atol=0, rtol=0)
    assert model.state_dict().keys() == model_weights.keys()

    before = generate()
    model.to(torch.float64).to(torch.float32)
    assert torch.equal(generate(), before)
    model.add_adapter(LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
    with_lora = generate()
    assert error(with_lora, before) > 0.01
    with pytest.raises(bb.Unsupported, match="went to 8 bits"):
        model.fuse_lora()
    with pytest.raises(bb.Unsupported, match="save it before optimize"):
        model.save_pretrained(tmp_path / "saved")
    assert torch.equal(generate(), with_lora)
    assert generate_other().isfinite().all()


def test_a_fused_lora_stays_fused(step):
    pipeline, run = step()
    model = pipeline.transformer
    model.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    model.fuse_lora()
    bb.optimize(model, "int8-linear")
    expected = run()
    with pytest.raises(bb.Unsupported, match="cannot be unfused"):
        model.unfuse_lora()
    assert torch.equal(run(), expected)


def test_8_bit_weights_load_only_in_their_own_format():
    int8, fp8 = (quantise_(nn.Linear(32, 16), dtype) for dtype in (torch.int8, FP8))
    for layer, other in ((int8, fp8), (fp8, int8)):
        with pytest.raises(bb.Unsupported, match=r"is in .*, and cannot be loaded from"):
            layer.load_state_dict(other.state_dict())
        with pytest.raises(bb.Unsupported, match="without scales"):
            layer.load_state_dict({"weight": layer.weight_values, "bias": layer.bias})


def test_pipeline_loads_and_hot_swaps_a_lora_on_top(step):
    def lora(seed):
        torch.manual_seed(seed)
        prefix, width = "transformer.transformer_blocks.0.attn.to_v", pipeline.transformer.inner_dim
        shapes = {"lora_A": (2, width), "lora_B": (width, 2)}
        return {f"{prefix}.{name}.weight": torch.randn(shape) for name, shape in shapes.items()}

    (pipeline, generate), (twin, generate_twin) = step(depth=1), step(depth=1)
    bb.optimize(pipeline, "int8-linear")
    for hotswap in (False, True):
        before = generate_twin()
        for each in (pipeline, twin):
            each.load_lora_weights(lora(hotswap), adapter_name="style", hotswap=hotswap)
        assert error(generate(), generate_twin()) < error(before, generate_twin()) / 4


@pytest.mark.parametrize("stack", ["int8-linear", "int8-linear+dynamo:eager"])
def test_each_change_is_followed_or_refused(stack):
    results = check_changes(stack)
    assert results["a LoRA"] == results["a hook"] == "followed"
    assert results["replaced weights"] == results["gradients"] == "refused"


def test_layers_with_hooks_are_refused_before_any_is_changed(step):
    pipeline, _ = step(depth=1)
    pipeline.transformer.enable_layerwise_casting(FP8, torch.float32)
    with pytest.raises(bb.Unsupported, match="cannot go to 8 bits: it has hooks"):
        bb.optimize(pipeline, "int8-linear")
    assert not any(isinstance(each, QuantisedLinear) for each in pipeline.transformer.modules())


def test_attention_changes_this_model_alone(step):
    (pipeline, generate), (_, generate_other) = step(depth=1), step(depth=1)
    expected = generate()
    bb.optimize(pipeline, "attention:_native_math")

    def operators(work):
        with torch.profiler.profile() as profile:
            torch.testing.assert_close(work(), expected, atol=1e-4, rtol=0)
        return {event.key for event in profile.key_averages()}

    math = "aten::_scaled_dot_product_attention_math"
    assert (math in operators(generate), math in operators(generate_other)) == (True, False)


@pytest.mark.parametrize(
    ("name", "stage", "message"),
    [
        ("sdxl-tiny", "attention:_native_math", "goes through diffusers' dispatcher"),
        ("flux-tiny", "attention:sage", "sageattention"),
        ("flux-tiny", "attention:nativ", "Did you mean 'native'"),
    ],
)
def test_attention_that_cannot_apply(step, name, stage, message):
    with pytest.raises(bb.BenchError, match=message):
        bb.optimize(step(name)[0], stage)


def dinov2():
    from PIL import Image
    from transformers import AutoModel

    picture = Image.effect_mandelbrot((224, 224), (-2, -1.5, 1, 1.5), 50)
    pixels = torch.frombuffer(bytearray(picture.tobytes()), dtype=torch.uint8).view(1, 1, 224, 224)
    x = (pixels.expand(1, 3, -1, -1) / 255 - 0.45) / 0.23
    return AutoModel.from_pretrained("facebook/dinov2-small"), lambda model: model(x)[0]


def ddpm():
    x, timesteps = torch.randn(4, 3, 32, 32), torch.tensor([50, 300, 600, 900])
    model = diffusers.UNet2DModel.from_pretrained("google/ddpm-cifar10-32")
    return model, lambda model: model(x, timesteps)[0]


@pytest.mark.slow
def test_bound_in_place_of_an_fp8_scale_is_near_enough_on_trained_weights():
    model, run = dinov2()
    ratios = []

    def note(layer, inputs, output):
        longest = largest_row_norm(quantise_rows(layer.weight, FP8))
        bounds = inputs[0].norm(dim=-1) * longest + layer.bias.abs().max()
        ratios.append(bounds / nn.functional.gelu(output).square().mean(dim=-1).sqrt())

    for block in model.encoder.layer:
        block.mlp.fc1.register_forward_hook(note)
    run(model)
    assert 1 < torch.cat(ratios).min() < torch.cat(ratios).max() < 2**14


@pytest.mark.slow
@pytest.mark.parametrize("load", [dinov2, ddpm])
def test_int8_on_trained_weights_is_no_worse_than_torchaos(load):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    model, run = load()
    expected, rival = run(model), copy.deepcopy(model)
    bb.optimize(model, "int8-linear")
    same = {path for path, layer in model.named_modules() if isinstance(layer, QuantisedLinear)}
    config = Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    quantize_(rival, config, filter_fn=lambda _, path: path in same)
    assert 0 < error(run(model), expected) < min(0.1, error(run(rival), expected))


class WideModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(256, 8960), nn.Linear(8960, 256)])

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x).relu())


@pytest.mark.gpu
@pytest.mark.parametrize("compiler", ["inductor", "aoti"])
@pytest.mark.parametrize("stage", ["fp8-linear", "int8-linear"])
def test_short_and_long_rows_under_a_compiler(stage, compiler):
    model = WideModel()
    x = torch.randn(2, 50, 256, device="cuda", dtype=torch.bfloat16)
    expected = model.to(x).eval()(x)
    assert 0 < error(bb.optimize(model, f"{stage}+{compiler}", example=x)(x), expected) < 0.07


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.parametrize("stage", ["fp8-linear", "int8-linear"])
def test_transposed_input_as_attention_over_a_feature_map_gives(stage, compiler, device):
    if (stage, device) == ("fp8-linear", "cpu") and torch.__version__ < "2.13":
        pytest.skip("needs the CPU fp8 matmul of torch 2.13")
    x = torch.randn(1, 256, 48).to(device, torch.bfloat16).transpose(1, 2)
    model = Blocks(nn.ModuleList([nn.Linear(256, 256)])).to(x).eval()
    expected = model(x)
    assert 0 < error(bb.optimize(model, f"{stage}+{compiler}")(x), expected) < 0.07


@pytest.mark.gpu
@pytest.mark.parametrize(("inputs", "outputs"), [(8960, 1536), (12288, 3072), (21504, 3072)])
def test_fp8_with_few_tokens_and_long_sums(inputs, outputs):
    linear = nn.Linear(inputs, outputs, device="cuda", dtype=torch.bfloat16)
    layer = quantise_(copy.deepcopy(linear), FP8)
    for tokens in (1, 24, 77, 342, 683):
        x = torch.randn(tokens, inputs, device="cuda", dtype=torch.bfloat16)
        assert 0 < error(layer(x), linear(x)) < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("compiler", ["eager", "inductor", "aoti"])
@pytest.mark.parametrize(("stage", "limit"), [("fp8-linear", 0.07), ("int8-linear", 0.025)])
def test_gelu_in_the_epilogue_skips_no_hook_or_new_weight(stage, limit, compiler):
    def model():
        blocks = nn.ModuleList([FeedForward(512, activation_fn="gelu-approximate")])
        return Blocks(blocks).to("cuda", torch.bfloat16).eval()

    x, first, second = torch.randn(3, 1500, 512).to("cuda", torch.bfloat16), model(), model()
    expected, options = first(x), {"fullgraph": True} if compiler == "inductor" else {}
    bb.optimize(first, f"{stage}+{compiler}", example=x, **options)(x)
    with torch.profiler.profile() as profile:
        assert 0 < error(first(x), expected) < limit
    if torch.cuda.get_device_capability() == (9, 0):
        assert "_matmul" in {event.key for event in profile.key_averages()}
    if compiler == "eager":
        second.blocks[0].net[0].proj.weight.mul_(100)
        first.load_state_dict(second.state_dict())
        assert 0 < error(first(x), second(x)) < limit
        for each in (first, second):
            each.blocks[0].net[0].proj.register_forward_hook(lambda _, __, output: -output)
        assert 0 < error(first(x), second(x)) < limit


class Blocks(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = blocks

    def forward(self, x):
        return self.blocks[0](x)
