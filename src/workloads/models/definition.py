"""What a named model consists of, and the components that several families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..options import NamedOptions

FULL_SIZE = {"height": 1024, "width": 1024}
TINY_SIZE = {"height": 64, "width": 64, "steps": 4}

Draw = Callable[..., Any]
"""`draw(name, *shape)` returns a seeded tensor of that shape for each prompt of the batch."""


@dataclass(frozen=True)
class Component:
    """An entry of a pipeline's model_index.json, with its configuration or the folder of that."""

    library: str
    class_name: str
    config: Mapping[str, Any] | Path = field(default_factory=dict)

    def with_config(self, **changes: Any) -> "Component":
        assert isinstance(self.config, Mapping)
        return replace(self, config={**self.config, **changes})


@dataclass(frozen=True, kw_only=True)
class NamedModel:
    name: str
    description: str
    options: type[NamedOptions] = NamedOptions
    defaults: Mapping[str, Any]
    """Values of its options."""
    spec_fields: Mapping[str, Any] = field(default_factory=dict)
    """Other fields of its `WorkloadSpec`, such as the default dtypes."""
    requires: tuple[str, ...] = ()
    """The releases that have its classes, if our oldest diffusers does not."""

    pipeline: str
    """The name of a class of diffusers: a pipeline, or the blocks of a modular one."""
    left_out_blocks: tuple[str, ...] = ()
    components: Mapping[str, Component]
    """The pipeline's models and its scheduler."""
    pipeline_config: Callable[[Any], Mapping[str, Any]] = lambda options: {}
    """The other arguments of the pipeline's constructor, given the options."""
    prepare: Callable[[Any], object] = lambda pipeline: None
    """What is done to the pipeline before its first call."""
    call: Mapping[str, Any] = field(default_factory=dict)
    """Arguments of the default call that no option stands for."""
    needs_a_prompt_for_each_sample: bool = False

    tokenizers: Mapping[str, int]
    """The length to which each tokenizer pads."""
    template_tokens: int | None = None
    """If the denoiser's text is not padded, or only under a mask: how many tokens it has beside
    the prompt's."""
    mask_argument: str | None = None
    """Of the call, for a text that is padded under a mask. `{}` stands for the text's name."""
    pads_on_the_left: bool = False
    embeddings: Callable[[Draw, Any, Mapping[str, int]], dict[str, Any]]
    """What the call takes in place of its texts, given the denoiser's config and their lengths."""

    max_depth: int
    depth_config: Callable[[int], Mapping[str, Any]] = lambda depth: {"num_layers": depth}
    """The change to a denoiser's config that gives it this depth."""

    def with_configs(self, **changes: Mapping[str, Any]) -> dict[str, Component]:
        """Its components, with changes to the configs of some."""
        return {
            name: component.with_config(**changes.get(name, {}))
            for name, component in self.components.items()
        }

    @property
    def is_modular(self) -> bool:
        return self.pipeline.endswith("Blocks")

    @property
    def denoisers(self) -> list[str]:
        return [name for name in self.components if name.startswith(("transformer", "unet"))]


def diffusers(class_name: str, **config: Any) -> Component:
    return Component("diffusers", class_name, config)


def transformers(class_name: str, **config: Any) -> Component:
    return Component("transformers", class_name, config)


VAE = diffusers(
    "AutoencoderKL",
    down_block_types=("DownEncoderBlock2D",) * 4,
    up_block_types=("UpDecoderBlock2D",) * 4,
    block_out_channels=(128, 256, 512, 512),
    layers_per_block=2,
    sample_size=1024,
)
FLUX_VAE = VAE.with_config(
    latent_channels=16,
    scaling_factor=0.3611,
    shift_factor=0.1159,
    use_quant_conv=False,
    use_post_quant_conv=False,
)
SDXL_VAE = VAE.with_config(latent_channels=4, scaling_factor=0.13025, force_upcast=True)
CLIP_L = transformers(
    "CLIPTextModel",
    vocab_size=49408,
    hidden_size=768,
    intermediate_size=3072,
    num_hidden_layers=12,
    num_attention_heads=12,
    bos_token_id=0,
    eos_token_id=2,
)
CLIP_G = replace(CLIP_L, class_name="CLIPTextModelWithProjection").with_config(
    hidden_size=1280,
    intermediate_size=5120,
    num_hidden_layers=32,
    num_attention_heads=20,
    projection_dim=1280,
    hidden_act="gelu",
)
T5_XXL = transformers(
    "T5EncoderModel",
    feed_forward_proj="gated-gelu",
    vocab_size=32128,
    d_model=4096,
    d_ff=10240,
    d_kv=64,
    num_layers=24,
    num_heads=64,
)
QWEN3_4B = transformers(
    "Qwen3ForCausalLM",
    vocab_size=151936,
    hidden_size=2560,
    intermediate_size=9728,
    num_hidden_layers=36,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    rope_theta=1e6,
    tie_word_embeddings=True,
)

TINY_HEADS = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 32}
TINY_VAE = {
    "block_out_channels": (8, 8, 8, 16),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    # On a CPU at batch 1, aot_eager of torch 2.11 and 2.13 fails on the layout that this leaves.
    "mid_block_add_attention": False,
}
TINY_VIDEO_VAE = {"base_dim": 8, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
TINY_ENCODER = {
    "vocab_size": 1000,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TINY_T5 = {
    "vocab_size": 1000,
    "d_model": 48,
    "d_ff": 96,
    "d_kv": 16,
    "num_layers": 3,
    "num_heads": 2,
}
TINY_QWEN3 = TINY_ENCODER | {"num_hidden_layers": 3, "num_key_value_heads": 1, "head_dim": 16}
