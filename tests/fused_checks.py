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

FAMILIES = (
    *("flux", "flux2", "flux3", "chroma", "hunyuan", "qwen-image", "qwen-image-2.1", "z-image"),
    *("krea2", "sd3", "wan", "hunyuan-video", "ltx2", "minimax-h3"),
)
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


def small_denoiser(family, dtype=torch.float32, device="cpu", depth=1, **config):
    """A model, and a function that calls it or any twin of it on a batch of two."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    heads = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": depth} | config
    two, mask = heads | {"num_layers": 2 * depth}, torch.tensor([[1, 0], [1, 1]], device=device)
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
        model = d.QwenImageTransformer2DModel(**two, **sizes)
        inputs |= {"img_shapes": [[(1, 2, 2)]] * 2, "encoder_hidden_states_mask": mask}
    elif family == "flux3":
        sizes = {"in_channels": 4, "joint_attention_dim": 4, "axes_dims_rope": (4,) * 4}
        model = d.Flux3Transformer2DModel(
            **heads, **sizes, num_single_layers=2 * depth, cond_in_channels=4
        )
        inputs |= {"img_ids": draw(4, 4), "txt_ids": draw(2, 4)}
        inputs |= {"image_cond_hidden_states": draw(2, 1, 4), "image_cond_ids": draw(1, 4)}
    elif family == "chroma":
        sizes = {"in_channels": 4, "joint_attention_dim": 4, "axes_dims_rope": (4, 6, 6)}
        sizes |= {"approximator_hidden_dim": 16, "approximator_layers": 1}
        model = d.ChromaTransformer2DModel(**heads, **sizes, num_single_layers=depth)
        inputs |= {"img_ids": draw(4, 3), "txt_ids": draw(2, 3)}
        inputs["attention_mask"] = torch.cat([mask, mask.new_ones(2, 4)], 1).to(dtype)
    elif family == "qwen-image-2.1":
        sizes = {"in_channels": 4, "context_in_dim": 4, "axes_dims_rope": (4, 6, 6)}
        model = d.QwenImage21Transformer2DModel(**two, **sizes)
        inputs |= {"img_shapes": [[(1, 2, 2)]] * 2, "encoder_hidden_states_mask": mask}
        inputs["img_mask"] = torch.tensor([[False, False, True]] * 2, device=device)
    elif family == "krea2":
        sizes = {"in_channels": 4, "axes_dims_rope": (4, 6, 6), "intermediate_size": 48}
        sizes |= {"num_key_value_heads": 1, "num_text_layers": 2, "text_hidden_dim": 4}
        sizes |= {"num_layerwise_text_blocks": 0, "num_refiner_text_blocks": 0}
        model = d.Krea2Transformer2DModel(**two, **sizes)
        inputs |= {"encoder_hidden_states": draw(2, 3, 2, 4), "position_ids": draw(7, 3)}
        inputs["encoder_attention_mask"] = torch.tensor([[1, 0, 0], [1, 0, 1]], device=device) > 0
    elif family == "sd3":
        sizes = {"in_channels": 4, "joint_attention_dim": 4, "pooled_projection_dim": 4}
        sizes |= {"caption_projection_dim": 32, "sample_size": 4, "qk_norm": "rms_norm"}
        model = d.SD3Transformer2DModel(**sizes | two)
        inputs |= {"hidden_states": draw(2, 4, 2, 4), "pooled_projections": draw(2, 4)}
    elif family == "hunyuan-video":
        sizes = {"in_channels": 4, "rope_axes_dim": (4, 6, 6), "num_refiner_layers": 0}
        sizes |= {"text_embed_dim": 4, "text_embed_2_dim": 4, "image_embed_dim": 4}
        model = d.HunyuanVideo15Transformer3DModel(**two, **sizes)
        inputs |= {"hidden_states": draw(2, 4, 2, 1, 2), "encoder_attention_mask": mask}
        inputs |= {"encoder_hidden_states_2": draw(2, 2, 4), "encoder_attention_mask_2": 0 * mask}
        inputs["image_embeds"] = 0 * draw(2, 1, 4)
    elif family == "ltx2":
        sizes = {"in_channels": 4, "audio_in_channels": 4, "caption_channels": 4}
        sizes |= {"audio_num_attention_heads": 2, "audio_attention_head_dim": 8}
        sizes |= {"cross_attention_dim": 32, "audio_cross_attention_dim": 16, "rope_type": "split"}
        model = d.LTX2VideoTransformer3DModel(**sizes | heads)
        inputs |= {"audio_hidden_states": draw(2, 3, 4), "audio_num_frames": 3}
        inputs |= {"audio_encoder_hidden_states": draw(2, 2, 4), "encoder_attention_mask": mask}
        inputs |= {"num_frames": 2, "height": 1, "width": 2, "sigma": inputs["timestep"]}
    elif family == "minimax-h3":
        sizes = {"in_channels": 1, "audio_in_channels": 4, "text_dim": 4, "num_refiner_layers": 0}
        sizes |= {"hidden_size": 64, "ffn_dim": 32, "time_embed_hidden_dim": 16, "rope_freq_dim": 2}
        model = d.MiniMaxH3Transformer3DModel(**two, **sizes, time_embed_dim=16)
        text, sound, video = torch.arange(8, device=device).tensor_split([2, 4])
        tags = torch.tensor([1, 1, 2, 2, 0, 0, 0, 0], device=device)
        inputs |= {"audio_hidden_states": draw(2, 2, 4), "position_ids": draw(8, 3)}
        inputs |= {"text_indices": text, "audio_indices": sound, "video_indices": video}
        inputs |= {"token_tags": tags, "timestep_indices": tags // 2}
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
        output, *sound = model(**inputs | more, return_dict=False)
        if family in ("ltx2", "minimax-h3"):
            return torch.cat([output.flatten(1), sound[0].flatten(1)], dim=1)
        return torch.stack(output) if isinstance(output, list) else output

    return seeded(model, device).to(dtype), call


def lora_for(model, rank, seed, only="", outside=False, **options):
    """As a file would hold it, with a change of about a third of each weight's size."""
    lists = nn.ModuleList | nn.ModuleDict
    blocks = tuple(name for name, each in model.named_children() if isinstance(each, lists))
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
