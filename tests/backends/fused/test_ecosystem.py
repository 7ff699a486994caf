"""What users and plugins put around fused blocks."""

import copy
import inspect

import diffusers as d
import pytest
import torch
from diffusers.models.transformers import transformer_flux

from bench_backends import ConfigError, Unsupported, optimize
from bench_backends.toolkit.fused import Kernels
from bench_backends.toolkit.fused.stream import DeferredResidual, Stream
from fused_checks import assert_fuses, error, flux_latents, seeded
from support import doc_blocks, register
from tiny_pipelines import SMALL_FLUX, small_flux, small_flux_inputs

pytestmark = pytest.mark.slow


@pytest.fixture
def flux(build, device):
    return build("flux-tiny", device=device, depth=1).pipeline


def test_flux_with_a_controlnet(flux, device):
    config = {**flux.transformer.config, "num_layers": 1, "num_single_layers": 1}
    controlnet = seeded(d.FluxControlNetModel.from_config(config), device)
    pipeline = d.FluxControlNetPipeline(**flux.components, controlnet=controlnet)
    call = {"control_image": torch.rand(1, 3, 32, 48)}
    expected = flux_latents(pipeline, **call)
    assert error(flux_latents(pipeline, **call, controlnet_conditioning_scale=0.0), expected) > 0.01
    optimize(pipeline, "fused", example=lambda: flux_latents(pipeline, **call))
    assert "forward" in vars(controlnet.transformer_blocks[0])
    assert 0 < error(flux_latents(pipeline, **call), expected) < (2e-5 if device == "cpu" else 2e-3)


def test_flux_kontext(flux):
    pipeline = d.FluxKontextPipeline(**flux.components)
    call = {"image": torch.rand(1, 3, 32, 32), "max_area": 32 * 48, "_auto_resize": False}
    expected = flux_latents(pipeline, **call)
    limit = 2e-4 if expected.is_cuda else 2e-5  # cuDNN runs the encoder in TF32
    assert 0 < error(flux_latents(optimize(pipeline, "fused"), **call), expected) < limit


@pytest.mark.parametrize("is_on_first", [True, False])
def test_first_block_cache_before_or_after_fusing(flux, is_on_first):
    config, call = d.FirstBlockCacheConfig(threshold=10), {"num_inference_steps": 3}
    uncached = flux_latents(flux, **call)
    flux.transformer.enable_cache(config)
    expected = flux_latents(flux, **call)
    assert error(uncached, expected) > 0.001
    if not is_on_first:
        flux.transformer.disable_cache()
    optimize(flux, "fused")
    if not is_on_first:
        assert error(flux_latents(flux, **call), uncached) < 2e-5
        flux.transformer.enable_cache(config)
    assert 0 < error(flux_latents(flux, **call), expected) < 2e-5
    flux.transformer.disable_cache()
    assert 0 < error(flux_latents(flux, **call), uncached) < 2e-5


def test_hooks_around_the_blocks_run_at_every_call(device):
    model, inputs = small_flux(device=device, num_single_layers=1)
    eager, gains = copy.deepcopy(model), [2.0]
    optimize(model, "fused")(**inputs)
    for each in (eager, model):
        each.x_embedder.register_forward_hook(lambda _, __, out: out * gains[0])
        each.transformer_blocks[0].register_forward_hook(
            lambda _, __, out: (out[0], out[1] + gains[0])
        )
        each.single_transformer_blocks[0].register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"temb": kwargs["temb"].mul_(3)}),
            with_kwargs=True,
        )
    for gains[0] in (2.0, 3.0):
        assert error(model(**inputs)[0], eager(**inputs)[0]) < 2e-5


@pytest.mark.parametrize("is_controlled", [False, True])
def test_sums_that_are_left_to_the_next_block_reach_whoever_kept_them(device, is_controlled):
    model, inputs = small_flux(device=device, num_layers=3, num_single_layers=3)
    controlnet = seeded(d.FluxControlNetModel.from_config(model.config), device)
    control = inputs | {"controlnet_cond": inputs["hidden_states"]}
    expected = controlnet(**control)
    torch.testing.assert_close(optimize(controlnet, "fused")(**control), expected)
    names = "controlnet_block_samples", "controlnet_single_block_samples"
    assert_fuses(
        model, **inputs, **dict(zip(names, expected, strict=True)) if is_controlled else {}
    )


def test_a_sum_that_the_next_block_does_not_get_is_an_error(device):
    deferred, x = DeferredResidual(), torch.ones(1, 2, 8, device=device)
    with deferred.around_block(is_followed=True):
        stream = Stream(x)
        stream.add(x[0])
        room = stream.result()
    with pytest.raises(Unsupported, match="did not hand"), deferred.around_block(False):
        Stream(room + 1)
    with pytest.raises(Unsupported, match="did not hand"):
        deferred.require_none_left()


def test_a_copy_of_the_models_class_may_write_to_what_lies_between_blocks(device):
    namespace = {
        "__name__": __name__,
        **{k: v for k, v in vars(transformer_flux).items() if "__" not in k},
    }
    source = inspect.getsource(d.FluxTransformer2DModel)
    edited = source.replace(
        "            # controlnet residual\n", "            hidden_states += 1; temb *= 2\n"
    )
    assert edited != source
    exec(edited, namespace)
    config = SMALL_FLUX | {"num_layers": 2, "num_single_layers": 2}
    assert_fuses(
        seeded(namespace["FluxTransformer2DModel"](**config), device),
        **small_flux_inputs(device=device),
    )


def test_a_replaced_attention_that_ignores_the_scale(device, monkeypatch):
    attend = torch.nn.functional.scaled_dot_product_attention
    patch = lambda query, key, value, **_: 2 * attend(query, key, value)  # noqa: E731
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", patch)
    model, inputs = small_flux(device=device)
    assert_fuses(seeded(model, device), **inputs)


def test_attention_of_the_toolkit_scales_its_queries_unless_told(device):
    query, key, value = torch.randn(3, 5, 16, device=device)
    expected = (query @ key.T / 4).softmax(-1) @ value
    attend = Kernels("model", torch.float32, query.device).attention(16)
    torch.testing.assert_close(attend(query, key, value, 1), expected)
    assert attend.query_factor != 1
    scaled = query * attend.query_factor
    torch.testing.assert_close(attend(scaled, key, value, 1, is_scaled=True), expected)


@pytest.mark.parametrize("backend", ["fused-fp8", "fused-int8"])
@pytest.mark.parametrize("skip", ["proj_mlp", "proj_out", "to_k", "net.2", "norm*"])
def test_skipped_layers_keep_their_weights(device, backend, skip):
    model, inputs = small_flux(torch.bfloat16, device, num_single_layers=1)
    expected = model(**inputs)[0]
    assert error(optimize(model, backend, skip=[skip])(**inputs)[0], expected) < 0.05
    layers = model.named_modules()
    kept = {name for name, layer in layers if "blocks" in name and type(layer) is torch.nn.Linear}
    assert kept
    assert all(skip.strip("*") in name or "attn.to_" in name for name in kept)


def test_skip_that_cannot_apply(device):
    model, _ = small_flux(torch.bfloat16, device)
    with pytest.raises(ConfigError, match="'to_z' matches no linear layer"):
        optimize(model, "fused-int8", skip=["to_z"])
    with pytest.raises(ConfigError, match=r"skip: the name fused stands for \[\]"):
        optimize(model, "fused", skip=["to_q"])


def test_parts_that_it_has_no_code_for_stay_eager(flux, device):
    flux.vae = d.AutoencoderTiny().to(device)
    with pytest.raises(Unsupported, match=r"no code for AutoencoderTiny\.decode"):
        optimize(flux, "fused", targets=["transformer", "vae.decode"])
    with pytest.warns(UserWarning, match="is left eager: .*no code for") as caught:
        optimize(flux, "fused", targets="all")
    left = {str(each.message).split()[0] for each in caught if "left eager" in str(each.message)}
    assert {"vae.decode", "text_encoder", "text_encoder_2"} <= left
    assert "forward" in vars(flux.transformer.transformer_blocks[0])


def test_a_plugins_family_as_the_manual_shows_it(device, tmp_path, monkeypatch):
    for block in doc_blocks("docs/families.md", "python"):
        (tmp_path / block.partition("\n")[0].removeprefix("# ")).write_text(block)
    register(tmp_path, "chroma", "chroma_plugin")
    monkeypatch.syspath_prepend(tmp_path)
    config = SMALL_FLUX | {"num_single_layers": 2, "approximator_hidden_dim": 16}
    del config["pooled_projection_dim"]
    model, inputs = (
        seeded(d.ChromaTransformer2DModel(**config), device),
        small_flux_inputs(device=device),
    )
    del inputs["pooled_projections"]
    mask = torch.tensor([[1.0, 0, 1, 1, 1]], device=device)  # as its pipeline makes one
    assert_fuses(model, **inputs, attention_mask=mask)
    assert "forward" not in vars(model.transformer_blocks[0])  # so ours was replaced
