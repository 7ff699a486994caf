"""HunyuanDiT, up to v1.1."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from diffusers import DDPMScheduler, HunyuanDiT2DModel
from transformers import BertConfig, BertModel

from .family import FULL_VAE, TINY_VAE, ModelFamily, autoencoder, t5_encoder
from .tokenizer import SeededTokenizer

# The pipeline pads to these lengths, whatever the model's size.
_BERT_TOKENS = 77
_T5_TOKENS = 256


class HunyuanDit(ModelFamily):
    absent: ClassVar[dict[str, Any]] = {
        "safety_checker": None,
        "feature_extractor": None,
        "requires_safety_checker": False,
    }

    transformer_config: ClassVar[dict[str, Any]] = {
        "num_layers": 40,
        "num_attention_heads": 16,
        "attention_head_dim": 88,
        "hidden_size": 1408,
        "mlp_ratio": 4.3637,
    }
    vae_config: ClassVar[dict[str, Any]] = FULL_VAE
    bert_config: ClassVar[dict[str, Any]] = {
        "vocab_size": 47020,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
    }
    t5_config: ClassVar[dict[str, Any]] = {
        "vocab_size": 250112,
        "d_model": 2048,
        "d_ff": 5120,
        "d_kv": 64,
        "num_layers": 24,
        "num_heads": 32,
    }

    def image_components(self) -> dict[str, Any]:
        depth = self.options.depth or self.transformer_config["num_layers"]
        config = self.transformer_config | {"num_layers": depth}
        return {
            "transformer": HunyuanDiT2DModel(
                in_channels=4, patch_size=2, sample_size=128, **config
            ),
            "vae": autoencoder(latent_channels=4, scaling_factor=0.13025, **self.vae_config),
        }

    def text_components(self) -> dict[str, Any]:
        seed = self.options.seed
        return {
            "text_encoder": BertModel(BertConfig(**self.bert_config)),
            "tokenizer": SeededTokenizer(self.bert_config["vocab_size"], _BERT_TOKENS, seed),
            "text_encoder_2": t5_encoder(**self.t5_config),
            "tokenizer_2": SeededTokenizer(self.t5_config["vocab_size"], _T5_TOKENS, seed),
        }

    def scheduler(self) -> Any:
        return DDPMScheduler(
            beta_start=0.00085,
            beta_end=0.03,
            beta_schedule="scaled_linear",
            prediction_type="v_prediction",
            clip_sample=False,
            steps_offset=1,
        )

    def random_embeddings(self, draw: Callable[..., torch.Tensor]) -> dict[str, Any]:
        config, batch = self.pipeline.transformer.config, self.options.batch
        encoders = {
            "": (_BERT_TOKENS, config.cross_attention_dim),
            "_2": (_T5_TOKENS, config.cross_attention_dim_t5),
        }
        arguments = {}
        for suffix, (tokens, width) in encoders.items():
            # Half of each text is padding, so that a backend that ignores the mask is wrong.
            mask = (torch.arange(tokens, device=self.device) < tokens // 2).long().repeat(batch, 1)
            for prefix in ("prompt", "negative_prompt"):
                arguments[f"{prefix}_embeds{suffix}"] = draw(prefix + suffix, batch, tokens, width)
                arguments[f"{prefix}_attention_mask{suffix}"] = mask
        return arguments

    def cut(self, transformer: Any, depth: int) -> None:
        """From the middle, since skip connections pair the first blocks with the last."""
        with_skip = depth // 2 - 1
        del transformer.blocks[depth - with_skip : len(transformer.blocks) - with_skip]
        transformer.register_to_config(num_layers=depth)


class HunyuanDitTiny(HunyuanDit):
    transformer_config: ClassVar[dict[str, Any]] = {
        "num_layers": 6,
        "num_attention_heads": 2,
        "attention_head_dim": 24,
        "hidden_size": 48,
        "cross_attention_dim": 32,
        "cross_attention_dim_t5": 40,
        "pooled_projection_dim": 16,
    }
    vae_config: ClassVar[dict[str, Any]] = TINY_VAE
    bert_config: ClassVar[dict[str, Any]] = {
        "vocab_size": 1000,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    t5_config: ClassVar[dict[str, Any]] = {
        "vocab_size": 1000,
        "d_model": 40,
        "d_ff": 80,
        "d_kv": 16,
        "num_layers": 3,
        "num_heads": 2,
    }
