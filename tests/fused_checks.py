"""Compare a fused model with eager."""

import copy

import diffusers as d
import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.utils import get_peft_model_state_dict, set_peft_model_state_dict
from torch import nn

from bench_backends import optimize
from bench_backends.toolkit.pipelines.seeded import seed_weights
from tiny_pipelines import SMALL_FLUX

FAMILIES = ("flux", "flux2", "hunyuan", "qwen-image", "wan", "z-image")
BACKENDS = {
    "fused": (torch.float32, 2e-5),
    "fused-fp8": (torch.bfloat16, 0.1),
    "fused-int8": (torch.bfloat16, 0.04),
}
"""Each with a dtype, and a limit for the error of one step against eager."""


def error(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()


def seeded(model, device):
    seed_weights(model, 0, "transformer")
    return model.eval().to(device)


def assert_fuses(model, limit=2e-5, **inputs):
    expected = model(**inputs)[0]
    assert 0 < error(optimize(model, "fused")(**inputs)[0], expected) < limit


def small_denoiser(family, dtype=torch.float32, device="cpu", depth=1):
    """A model, and a function that calls it or any twin of it on a batch of two."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    heads = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": depth}
    inputs = {"hidden_states": draw(2, 4, 4), "encoder_hidden_states": draw(2, 2, 4)}
    inputs["timestep"] = torch.tensor([0.25, 0.5], device=device, dtype=dtype)
    if family == "flux":
        model = d.FluxTransformer2DModel(**SMALL_FLUX | heads | {"num_single_layers": depth})
        inputs |= {"pooled_projections": draw(2, 4), "img_ids": draw(4, 3), "txt_ids": draw(2, 3)}
    elif family == "flux2":
        sizes = {"in_channels": 4, "joint_attention_dim": 4, "axes_dims_rope": (4,) * 4}
        model = d.Flux2Transformer2DModel(
            **heads, **sizes, num_single_layers=depth, guidance_embeds=False
        )
        inputs |= {"img_ids": draw(2, 4, 4), "txt_ids": draw(2, 2, 4)}
    elif family == "qwen-image":
        sizes = {"in_channels": 4, "joint_attention_dim": 4, "axes_dims_rope": (4, 6, 6)}
        model = d.QwenImageTransformer2DModel(**heads | {"num_layers": 2 * depth}, **sizes)
        mask = torch.tensor([[1, 0], [1, 1]], device=device)
        inputs |= {"img_shapes": [[(1, 2, 2)]] * 2, "encoder_hidden_states_mask": mask}
    elif family == "wan":
        sizes = {"in_channels": 4, "text_dim": 4, "ffn_dim": 48, "num_layers": 2 * depth}
        sizes["out_channels"] = 4
        model = d.WanTransformer3DModel(**heads | sizes)
        inputs["hidden_states"] = draw(2, 4, 1, 4, 4)
    elif family == "z-image":
        sizes = {"dim": 48, "n_heads": 3, "n_kv_heads": 3, "axes_dims": [4, 6, 6]}
        sizes |= {"n_layers": depth, "n_refiner_layers": 1, "in_channels": 4, "cap_feat_dim": 4}
        model = d.ZImageTransformer2DModel(**sizes)
        inputs = {"x": [draw(4, 1, 4, 4)], "t": inputs["timestep"][:1], "cap_feats": [draw(2, 4)]}
    else:
        sizes = {"hidden_size": 32, "in_channels": 4, "patch_size": 2, "sample_size": 4}
        sizes |= {"cross_attention_dim": 16, "cross_attention_dim_t5": 8, "text_len": 2}
        sizes |= {"text_len_t5": 2, "pooled_projection_dim": 8, "num_layers": 4}
        model = d.HunyuanDiT2DModel(**heads | sizes, use_style_cond_and_image_meta_size=False)
        mask = torch.ones(2, 2, device=device)
        inputs |= {"hidden_states": draw(2, 4, 4, 4), "encoder_hidden_states": draw(2, 2, 16)}
        inputs |= {"encoder_hidden_states_t5": draw(2, 2, 8), "text_embedding_mask": mask}
        inputs["text_embedding_mask_t5"] = mask

    def call(model, **more):
        output = model(**inputs | more, return_dict=False)[0]
        return torch.stack(output) if isinstance(output, list) else output

    return seeded(model, device).to(dtype), call


def lora_for(model, rank, seed, only="", outside=False, **options):
    """As a file would hold it, with a change of about a third of each weight's size."""
    blocks = tuple(name for name, each in model.named_children() if type(each) is nn.ModuleList)
    layers = [
        path
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and only in path and (outside or path.startswith(blocks))
    ]
    config = {"r": rank, "lora_alpha": 2 * rank, "target_modules": layers, **options}
    model = copy.deepcopy(model)
    inject_adapter_in_model(LoraConfig(**config), model)
    generator, weights = torch.manual_seed(seed), {}
    for name, weight in get_peft_model_state_dict(model).items():
        drawn = torch.randn(weight.shape, generator=generator) * weight.shape[-1] ** -0.5
        weights[f"transformer.{name}"] = (0.4 * drawn).to(weight.dtype)
    return weights, {f"transformer.{key}": value for key, value in config.items()}


def load_lora(model, lora, name, **options):
    weights, metadata = lora
    if hasattr(model, "load_lora_adapter"):
        model.load_lora_adapter(dict(weights), metadata=metadata, adapter_name=name, **options)
    else:  # HunyuanDiT takes LoRAs only through peft
        weights, config = ({k.partition(".")[2]: v for k, v in each.items()} for each in lora)
        inject_adapter_in_model(LoraConfig(**config), model, name)
        set_peft_model_state_dict(model, weights, name)


def flux_latents(pipeline, **call):
    size = {"height": 32, "width": 48, "num_inference_steps": 2, "max_sequence_length": 4}
    call = {"prompt": "a cat", "output_type": "latent", **size, **call}
    return pipeline(**call, generator=torch.manual_seed(0))[0]
