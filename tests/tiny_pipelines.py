"""Miniatures of pipeline classes that bench-backends has no code for."""

import time
from pathlib import Path

import diffusers as d
import torch
from transformers import (
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTextModelWithProjection,
    T5Config,
    T5EncoderModel,
    UMT5Config,
    UMT5EncoderModel,
)

from bench_backends.workloads.tokenizer import byte_tokenizer

T5 = {"vocab_size": 300, "d_model": 32, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2}
DIT = {"sample_size": 8, "num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 8}

SMALL_FLUX = {
    "num_layers": 1,
    "num_single_layers": 0,
    "num_attention_heads": 1,
    "attention_head_dim": 16,
    "axes_dims_rope": (4, 6, 6),
    "in_channels": 4,
    "joint_attention_dim": 4,
    "pooled_projection_dim": 4,
}


def small_flux_inputs(dtype=torch.float32, device="cpu"):
    shapes = {
        "hidden_states": (1, 2, 4),
        "encoder_hidden_states": (1, 3, 4),
        "pooled_projections": (1, 4),
        "timestep": (1,),
        "img_ids": (2, 3),
        "txt_ids": (3, 3),
    }
    return {name: torch.rand(shape).to(device, dtype) for name, shape in shapes.items()}


def small_flux(dtype=torch.float32, device="cpu", **config):
    inputs = small_flux_inputs(dtype, device)
    model = d.FluxTransformer2DModel(**SMALL_FLUX | config).to(device, dtype).eval()
    return model, inputs | {"return_dict": False}


def tokenizer():
    return byte_tokenizer(Path("absent"))


def clip(kind=CLIPTextModel):
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "projection_dim"), 16)
    ids = {"vocab_size": 300, "bos_token_id": 0, "eos_token_id": 2}
    return kind(CLIPTextConfig(num_hidden_layers=2, num_attention_heads=2, **sizes, **ids))


def vae(**config):
    return d.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(8, 8),
        norm_num_groups=4,
        **config,
    )


def unet(**config):
    return d.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        **config,
    )


def sdxl():
    denoiser = unet(
        cross_attention_dim=32,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + 16,
    )
    encoders = clip(), clip(CLIPTextModelWithProjection)
    return d.StableDiffusionXLPipeline(
        vae(), *encoders, tokenizer(), tokenizer(), denoiser, d.EulerDiscreteScheduler()
    )


def modular_sdxl():
    pipeline = d.StableDiffusionXLAutoBlocks().init_pipeline()
    pipeline.update_components(**{k: v for k, v in sdxl().components.items() if v is not None})
    return pipeline


def sd3():
    transformer = d.SD3Transformer2DModel(
        in_channels=4,
        out_channels=4,
        joint_attention_dim=32,
        caption_projection_dim=16,
        pooled_projection_dim=32,
        **DIT,
    )
    clips = [part for _ in range(2) for part in (clip(CLIPTextModelWithProjection), tokenizer())]
    scheduler, t5 = d.FlowMatchEulerDiscreteScheduler(), T5EncoderModel(T5Config(**T5))
    return d.StableDiffusion3Pipeline(
        transformer, scheduler, vae(shift_factor=0.1), *clips, t5, tokenizer()
    )


def slow_sd3():
    """A sleep stands for its work, so that skipping shows on a busy machine too."""
    pipeline = sd3()
    pipeline.transformer.proj_out.register_forward_hook(lambda *_: time.sleep(0.02))
    return pipeline


def pixart():
    transformer = d.PixArtTransformer2DModel(caption_channels=32, cross_attention_dim=16, **DIT)
    t5 = T5EncoderModel(T5Config(**T5))
    return d.PixArtAlphaPipeline(tokenizer(), t5, vae(), transformer, d.DDIMScheduler())


def wan():
    transformer = d.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, text_dim=32, ffn_dim=32, num_layers=2
    )
    return d.WanPipeline(
        tokenizer=tokenizer(),
        text_encoder=UMT5EncoderModel(UMT5Config(**T5)),
        transformer=transformer,
        vae=d.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=d.FlowMatchEulerDiscreteScheduler(),
    )


def img2img():
    parts = vae(), clip(), tokenizer(), unet(cross_attention_dim=16), d.DDIMScheduler()
    return d.StableDiffusionImg2ImgPipeline(*parts, None, None, requires_safety_checker=False)


def controlled(nets):
    denoiser = unet(cross_attention_dim=16)
    sizes = {"conditioning_embedding_out_channels": (4, 8)}
    controls = [d.ControlNetModel.from_unet(denoiser, **sizes) for _ in range(nets)]
    for weight in (weight for net in controls for weight in net.parameters() if not weight.any()):
        torch.nn.init.normal_(weight, std=0.1)
    parts = vae(), clip(), tokenizer(), denoiser, controls if nets > 1 else controls[0]
    return d.StableDiffusionControlNetPipeline(
        *parts, d.DDIMScheduler(), None, None, requires_safety_checker=False
    )


def dit():
    return d.DiTPipeline(d.DiTTransformer2DModel(out_channels=8, **DIT), vae(), d.DDIMScheduler())


BUILDERS = {build.__name__: build for build in (sdxl, sd3, pixart, wan, img2img, dit)}


def save_all(folder):
    for name, build in BUILDERS.items():
        torch.manual_seed(0)
        build().save_pretrained(folder / name)
    return folder
