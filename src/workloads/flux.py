"""FLUX.1."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FluxTransformer2DModel
from transformers import CLIPTextConfig, CLIPTextModel

from .family import FULL_VAE, TINY_VAE, ModelFamily, autoencoder, t5_encoder
from .options import FluxOptions
from .tokenizer import SeededTokenizer

_SINGLE_BLOCKS_PER_DOUBLE = 2


class FluxDev(ModelFamily):
    options: FluxOptions

    transformer_config: ClassVar[dict[str, Any]] = {"num_layers": 19, "guidance_embeds": True}
    vae_config: ClassVar[dict[str, Any]] = FULL_VAE
    scheduler_config: ClassVar[dict[str, Any]] = {"shift": 3.0, "use_dynamic_shifting": True}
    clip_config: ClassVar[dict[str, Any]] = {
        "vocab_size": 49408,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
    }
    t5_config: ClassVar[dict[str, Any]] = {
        "vocab_size": 32128,
        "d_model": 4096,
        "d_ff": 10240,
        "d_kv": 64,
        "num_layers": 24,
        "num_heads": 64,
    }

    def image_components(self) -> dict[str, Any]:
        depth = self.options.depth or self.transformer_config["num_layers"]
        return {
            "transformer": FluxTransformer2DModel(**self.transformer_config | _layers(depth)),
            "vae": autoencoder(
                latent_channels=16,
                scaling_factor=0.3611,
                shift_factor=0.1159,
                use_quant_conv=False,
                use_post_quant_conv=False,
                **self.vae_config,
            ),
        }

    def text_components(self) -> dict[str, Any]:
        clip = CLIPTextConfig(bos_token_id=0, eos_token_id=2, **self.clip_config)
        seed = self.options.seed
        return {
            "text_encoder": CLIPTextModel(clip),
            "tokenizer": SeededTokenizer(clip.vocab_size, clip.max_position_embeddings, seed),
            "text_encoder_2": t5_encoder(**self.t5_config),
            "tokenizer_2": SeededTokenizer(self.t5_config["vocab_size"], 512, seed),
        }

    def scheduler(self) -> Any:
        return FlowMatchEulerDiscreteScheduler(**self.scheduler_config)

    def arguments(self, other: bool) -> dict[str, Any]:
        return {"max_sequence_length": self.options.text_tokens} | super().arguments(other)

    def random_embeddings(self, draw: Callable[..., torch.Tensor]) -> dict[str, Any]:
        config, batch = self.pipeline.transformer.config, self.options.batch
        tokens = self.options.text_tokens
        return {
            "prompt_embeds": draw("t5", batch, tokens, config.joint_attention_dim),
            "pooled_prompt_embeds": draw("clip", batch, config.pooled_projection_dim),
        }

    def cut(self, transformer: Any, depth: int) -> None:
        del transformer.transformer_blocks[depth:]
        del transformer.single_transformer_blocks[depth * _SINGLE_BLOCKS_PER_DOUBLE :]
        transformer.register_to_config(**_layers(depth))


class FluxSchnell(FluxDev):
    transformer_config: ClassVar[dict[str, Any]] = {"num_layers": 19}
    scheduler_config: ClassVar[dict[str, Any]] = {}


class FluxTiny(FluxDev):
    transformer_config: ClassVar[dict[str, Any]] = {
        "num_layers": 2,
        "guidance_embeds": True,
        "num_attention_heads": 2,
        "attention_head_dim": 32,
        "axes_dims_rope": (8, 12, 12),
        "joint_attention_dim": 48,
        "pooled_projection_dim": 32,
    }
    vae_config: ClassVar[dict[str, Any]] = TINY_VAE
    clip_config: ClassVar[dict[str, Any]] = {
        "vocab_size": 1000,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    t5_config: ClassVar[dict[str, Any]] = {
        "vocab_size": 1000,
        "d_model": 48,
        "d_ff": 96,
        "d_kv": 16,
        "num_layers": 3,
        "num_heads": 2,
    }


def _layers(depth: int) -> dict[str, int]:
    return {"num_layers": depth, "num_single_layers": depth * _SINGLE_BLOCKS_PER_DOUBLE}
