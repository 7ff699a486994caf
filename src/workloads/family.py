"""A model family whose architecture is known, so that it can be built with random weights."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import diffusers
import torch
from diffusers import AutoencoderKL
from torch import nn
from transformers import T5Config, T5EncoderModel

from .. import ConfigError
from .options import FamilyOptions
from .pipeline import DiffusersWorkload
from .seeded import made_on, seed_weights, seeded_tensor

_TEXT_COMPONENTS = ("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")

FULL_VAE = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}
TINY_VAE = {
    "block_out_channels": (8, 8, 8, 16),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    # On a CPU at batch 1, aot_eager of torch 2.11 and 2.13 fails on the layout that this leaves.
    "mid_block_add_attention": False,
}


class ModelFamily(DiffusersWorkload):
    options: FamilyOptions
    absent: ClassVar[dict[str, Any]] = {}
    """Arguments of the pipeline for components that a benchmark does without."""

    @abstractmethod
    def image_components(self) -> dict[str, Any]:
        """A new transformer of the chosen depth, and a VAE."""

    @abstractmethod
    def text_components(self) -> dict[str, Any]:
        """New text encoders and their tokenizers."""

    @abstractmethod
    def scheduler(self) -> Any:
        """A new scheduler."""

    @abstractmethod
    def random_embeddings(self, draw: Callable[..., torch.Tensor]) -> dict[str, Any]:
        """What the pipeline takes in place of a prompt, from `draw(name, *shape)`."""

    @abstractmethod
    def cut(self, transformer: Any, depth: int) -> None:
        """Remove blocks from a pretrained transformer."""

    @property
    def pipeline_class(self) -> Any:
        return getattr(diffusers, self.options.pipeline_class)

    def build_pipeline(self) -> Any:
        without_text = {} if self.options.loads_text_encoders else dict.fromkeys(_TEXT_COMPONENTS)
        if source := self.options.pretrained_source:
            return self._load(source, without_text)
        with made_on(self.device, self.dtype):
            components = self.image_components() | (without_text or self.text_components())
        for name, component in components.items():
            if isinstance(component, nn.Module):
                seed_weights(component, self.options.seed, name)
        return self.pipeline_class(**components, scheduler=self.scheduler(), **self.absent)

    def describe_weights(self) -> str:
        options = self.options
        facts = ["pretrained weights" if options.pretrained_source else "seeded random weights"]
        if options.depth:
            facts.append(f"depth cut to {options.depth}")
        if not (options.text_encoders or options.embeddings):
            facts.append("random embeddings in place of the text encoders")
        return ", ".join(facts)

    def prompt_embeddings(self, other: bool) -> dict[str, torch.Tensor]:
        if self.options.text_encoders or self.options.embeddings:
            return super().prompt_embeddings(other)

        def draw(name: str, *shape: int) -> torch.Tensor:
            return seeded_tensor(shape, self.options.seed + other, name, self.device, self.dtype)

        return self.random_embeddings(draw)

    def _load(self, source: str, left_out: dict[str, None]) -> Any:
        pipeline = self.pipeline_class.from_pretrained(
            source, torch_dtype=self.dtype, **left_out, **self.absent
        )
        if depth := self.options.depth:
            if depth > (available := pipeline.transformer.config.num_layers):
                raise ConfigError(f"depth is {depth}, but {source} has only {available} layers")
            self.cut(pipeline.transformer, depth)
        return pipeline.to(self.device)


def autoencoder(**config: Any) -> Any:
    levels = len(config["block_out_channels"])
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * levels,
        up_block_types=("UpDecoderBlock2D",) * levels,
        sample_size=1024,
        **config,
    )


def t5_encoder(**config: Any) -> Any:
    return T5EncoderModel(T5Config(feed_forward_proj="gated-gelu", **config))
